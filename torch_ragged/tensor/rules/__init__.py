"""One file for each family of functions. Importing them fills the registry."""

from . import along, autograd, conversion, indexing, joining, losses, nn, pointwise, products, reductions, shape  # noqa: F401
