"""One file for each family of functions. Importing them fills the registry."""

from . import along, attention, autograd, conversion, indexing, joining, losses, multi, nn, pointwise  # noqa: F401
from . import products, recurrent, reductions, shape, windows  # noqa: F401, I001
from . import variants  # noqa: F401, I001  (last, since it draws on the others)
