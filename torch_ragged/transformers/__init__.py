"""Runs Hugging Face models on real tokens only. Needs ``transformers`` 5."""

# Saved models name these two by this module.
from .forward import unpadded_forward as _forward  # noqa: F401
from .patching import replica_of as _replica  # noqa: F401
from .patching import restore, unpad

__all__ = ["restore", "unpad"]
