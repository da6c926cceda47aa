"""Windows that slide over each item, on one to three dims.

``values`` is ``(rows, channels)``. ``sizes`` and ``new_sizes`` have a row for each item, with its sizes before and
after. Window ``p`` starts at ``p * stride - padding``. The two tables are read on the host, so keep them there.
"""

from collections.abc import Sequence

from torch import Tensor

from ._common import fake, new_size, ragged


def convolve(
    values: Tensor,
    sizes: Tensor,
    new_sizes: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
    transposed: bool = False,
    total_length: int | None = None,
) -> Tensor:
    """torch's convolution, or its transposed one, of each item."""
    return ragged().convolve(
        values, sizes, new_sizes, weight, bias, stride, padding, dilation, groups, transposed, total_length
    )


def max_pool(
    values: Tensor,
    sizes: Tensor,
    new_sizes: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    total_length: int | None = None,
) -> Tensor:
    """The maximum of each window."""
    return ragged().max_pool(values, sizes, new_sizes, kernel_size, stride, padding, dilation, total_length)


def sum_pool(
    values: Tensor,
    sizes: Tensor,
    new_sizes: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    total_length: int | None = None,
) -> Tensor:
    """The sum of each window."""
    return ragged().sum_pool(values, sizes, new_sizes, kernel_size, stride, padding, total_length)


@fake("convolve")
def _(
    values: Tensor,
    sizes: Tensor,
    new_sizes: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: object,
    padding: object,
    dilation: object,
    groups: int = 1,
    transposed: bool = False,
    total_length: int | None = None,
) -> Tensor:
    return values.new_empty(new_size(total_length), weight.shape[1] * groups if transposed else weight.shape[0])


@fake("_convolve_weight_gradient")
def _(values: Tensor, sizes: Tensor, grad: Tensor, new_sizes: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return weight.new_empty(weight.shape)


@fake("_pool")
def _(source: Tensor, *rest: int | None) -> Tensor:
    return source.new_empty(new_size(rest[-1]), source.shape[1])
