"""per_item: runs code that is written for one dense item on a whole batch."""

from .wrappers import per_item

__all__ = ["per_item"]
