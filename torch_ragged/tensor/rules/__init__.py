"""One file for each family of functions. Importing them fills the registry."""

from . import (  # noqa: F401
    along,
    attention,
    autograd,
    conversion,
    indexing,
    joining,
    losses,
    multi,
    nn,
    pointwise,
    products,
    recurrent,
    reductions,
    shape,
    windows,
)
