"""The rules for batches with nested levels. Most hand the call to the ordinary rules, on the level below."""

from . import across, forms, rowwise, selecting  # noqa: F401  (they fill the table)
