"""A call of each operator that the compiler takes, at a size that grows with `n`."""

import torch
from support import offsets_of

from torch_ragged import ops

SAMPLES = {}


def sample(function):
    SAMPLES[function.__name__] = function
    return function


class Inputs:
    def __init__(self, n, device):
        self.n, self.device = n, device
        self.lengths = [n + 2, *range(1, n + 1), 2]
        self.items, self.total, self.longest = len(self.lengths), sum(self.lengths), n + 2
        self.offsets = offsets_of(self.lengths, device)
        self.values = self.leaf(self.total, 3)

    def leaf(self, *shape):
        return torch.randn(shape, device=self.device, requires_grad=True)

    def table(self, columns):
        sizes = torch.stack([self.offsets.diff() + column for column in range(columns)], 1)
        return sizes, int(sizes.prod(1).sum())

    def packed(self):
        data, sizes, _, ranks = ops.to_packed(self.values.detach(), self.offsets)
        return data.requires_grad_(), sizes, ranks

    def sparse(self, layout):
        matrix = torch.rand(self.n + 20, self.n + 30, device=self.device).sub(0.5).relu().to_sparse(layout=layout)
        indices = [matrix.indices()] if layout == torch.sparse_coo else [matrix.crow_indices(), matrix.col_indices()]
        return *(
            x.clone(memory_format=torch.contiguous_format) for x in indices
        ), matrix.values().clone().requires_grad_()


@sample
def cat(x):
    return [x.leaf(3, x.n), x.leaf(0), x.leaf(3, x.total)], 1


@sample
def nested_tensor(x):
    return ([x.leaf(x.n, 3), x.values],)


@sample
def pad_sequence(x):
    return [x.leaf(x.n, 3), x.values], True, 1.5, "left"


@sample
def constant_pad_nd(x):
    return x.values, [2, -1, -1, 3], 1.5


@sample
def to_padded(x):
    return x.values, x.offsets, 1.5


@sample
def from_padded(x):
    return x.leaf(x.items, x.longest + 7, 3), x.offsets


@sample
def pack_padded(x):
    return x.leaf(x.longest + 7, x.items, 3), torch.tensor(x.lengths), False, False


@sample
def to_packed(x):
    return x.values, x.offsets


@sample
def pad_packed(x):
    return *x.packed(), True


@sample
def from_packed(x):
    return x.packed()


@sample
def invert_permutation(x):
    return (torch.randperm(x.n, device=x.device),)


@sample
def attention(x):
    rows = [x.leaf(x.total, heads, 16) for heads in (4, 2, 2)]
    return *rows, x.offsets, x.offsets.clone(), x.leaf(x.longest + 20, x.longest + 20), 0.0, True


@sample
def join_blocks(x):
    return [x.leaf(3, x.n, x.n + 1), x.leaf(3, x.total, 2)], [1, 2]


@sample
def pad_blocks(x):
    sizes, total = x.table(2)
    return x.leaf(3, total), sizes, 1, [x.longest + 20, x.longest + 21], 1.5


@sample
def unpad_blocks(x):
    return x.leaf(x.items, 3, x.longest + 20, x.longest + 21), x.table(2)[0], 1


@sample
def matmul_blocks(x):
    sizes, _ = x.table(3)
    return *(x.leaf(2, int(sizes[:, i : i + 2].prod(1).sum())) for i in (0, 1)), sizes, False, True


def planes(x, shrinks=1):
    """Values, and the sizes of the images before and after a window of 2 by 2."""
    sizes, total = x.table(2)
    return x.leaf(total, 4), sizes.cpu(), sizes.cpu() - shrinks


@sample
def convolve(x):
    return *planes(x, -1), x.leaf(6, 2, 2, 2), x.leaf(6), [1, 1], [1, 1], [1, 1], 2


@sample
def max_pool(x):
    return *planes(x), [2, 2], [1, 1], [0, 0], [1, 1]


@sample
def sum_pool(x):
    return *planes(x), [2, 2], [1, 1], [0, 0]


@sample
def ctc_loss(x):
    labels = torch.arange(x.items, device=x.device) % 2 + 1
    return x.values.detach().log_softmax(1).requires_grad_(), x.offsets, labels, offsets_of([1] * x.items, x.device)


@sample
def coo_mul_dense(x):
    return *x.sparse(torch.sparse_coo), [x.n + 20, x.n + 30], x.leaf(x.n + 30)


@sample
def csr_mul_dense(x):
    return *x.sparse(torch.sparse_csr), [x.n + 20, x.n + 30], x.leaf(x.n + 20, x.n + 30)


@sample
def coo_mul_coo(x):
    return *x.sparse(torch.sparse_coo), *x.sparse(torch.sparse_coo), [x.n + 20, x.n + 30]


@sample
def csr_mul_csr(x):
    return *x.sparse(torch.sparse_csr), *x.sparse(torch.sparse_csr), [x.n + 20, x.n + 30]


for name in "sum mean prod max min amax amin logsumexp any all softmax log_softmax cumsum sort argsort flip".split():
    SAMPLES[name] = lambda x: (x.values, x.offsets)
for name in ("cumprod", "logcumsumexp"):
    SAMPLES[name] = lambda x: (x.values, x.offsets)
for name in ("positions", "item_ids"):
    SAMPLES[name] = lambda x: (x.offsets,)
SAMPLES |= {
    "block_offsets": lambda x: (x.table(2)[0],),
    "var": lambda x: (x.values, x.offsets, 0.0),
    "spread": lambda x: (x.leaf(x.items, 3), x.offsets),
    "scale_items": lambda x: (x.values, x.offsets, x.leaf(x.items, 3), x.leaf(x.items, 3)),
    "fft": lambda x: (torch.view_as_complex(x.leaf(x.total, 3, 2)).detach().requires_grad_(), x.offsets),
    "topk": lambda x: (x.values, x.offsets, 1),
    "bmm": lambda x: (x.values, x.offsets, x.leaf(x.items, 3, 4)),
    "bmm_transposed": lambda x: (x.values, x.offsets, x.leaf(x.total, 4)),
    "pick_items": lambda x: (x.values, x.offsets, torch.arange(2 * x.n + 9, device=x.device) % 3),
    "slice": lambda x: (x.values, x.offsets, -3, None, 2),
    "select": lambda x: (x.values, x.offsets, -1),
    "gather": lambda x: (x.values, x.offsets, torch.zeros_like(x.values, dtype=torch.int64), x.offsets.clone()),
    "keep_rows": lambda x: (x.values, x.offsets, x.values[:, 0] > 0),
    "take_windows": lambda x: (x.values, torch.zeros_like(x.offsets[1:]), x.offsets),
    "take_steps": lambda x: (x.values, x.offsets, x.offsets.clone(), x.offsets.diff() - 1, -2),
    "shift_items": lambda x: (x.values, x.offsets, x.offsets * 2, 1, 1.5),
    "extend_items": lambda x: (x.values, x.offsets, x.offsets * 2, 1, "circular"),
    "bin_items": lambda x: (x.values, x.offsets, 2),
    "take_blocks": lambda x: (
        x.values,
        x.offsets[1:] - 1,
        x.table(2)[0],
        x.offsets.new_tensor([-1, 0]).repeat(x.items, 1),
    ),
    "roll": lambda x: (x.values, x.offsets, 2),
    "pad_items": lambda x: (x.values, x.offsets, 2, -1, 1.5),
    "cat_items": lambda x: ([x.values, x.leaf(x.total, 3)], [x.offsets, x.offsets.clone()]),
}
