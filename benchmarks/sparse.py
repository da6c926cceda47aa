"""Cases for sparse_mul, on matrices with one element in twenty stored."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torch_ragged import sparse_mul

from .harness import Case, Contest


def matrix(side: int, layout: torch.layout, device: str) -> Tensor:
    keys = torch.randint(side * side, (side * side // 20,), device=device).unique()
    values = torch.rand(len(keys), device=device) + 1
    coo = torch.sparse_coo_tensor(torch.stack([keys // side, keys % side]), values, (side, side), is_coalesced=True)
    return coo.to_sparse(layout=layout)


def product(side: int, layout: torch.layout, kind: str, device: str, trains: bool) -> Contest:
    a = matrix(side, layout, device).requires_grad_(trains)
    b = {
        "sparse": lambda: matrix(side, layout, device),
        "dense": lambda: torch.rand(side, side, device=device) + 1,
        "row": lambda: torch.rand(side, device=device) + 1,
        "number": lambda: 2.5,
    }[kind]()
    # torch's CSR kernel takes no vector, but it takes one that is expanded.
    whole = b.expand(side, side) if kind == "row" and layout == torch.sparse_csr else b
    operator = torch.ops.ragged.sparse_mul.Scalar if kind == "number" else torch.ops.ragged.sparse_mul
    return Contest(
        {"python": lambda: sparse_mul(a, b), "torch.ops": lambda: operator(a, b)},
        {"torch": lambda: a * whole},
        [a],
        lambda result: result.to_sparse_coo().coalesce().values(),
        moved_bytes=a._nnz() * (20 if layout == torch.sparse_coo else 12),
    )


def cases() -> Iterator[Case]:
    for size, side in [("500", 100), ("200 thousand", 2000), ("10 million", 14_400)]:
        for name, layout in [("COO", torch.sparse_coo), ("CSR", torch.sparse_csr)]:
            for kind in ("sparse", "dense", "row", "number"):
                yield Case(
                    "sparse_mul", f"{name} x {kind}, {size}", partial(product, side, layout, kind), compiles=False
                )
