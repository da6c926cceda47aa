"""Gradients and hooks. They are those of the rows, wrapped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..._extension import _C
from ..._private import as_plain_tensors, hook_on_edge, is_compiling, view_base, with_rules
from ..aliasing import OfData, as_view
from ..batch import Batch, is_any_ragged, unwrap, wrap
from ..checks import listed
from ..errors import Refused, unsupported
from ..gradients import rows_of_gradient
from ..levels import below, for_level_below, has_levels
from ..operands import Frame
from ..registry import Function, getters, rule
from ..type import RaggedTensor


def _rows(x: Any) -> Any:
    return unwrap(x) if is_any_ragged(x) else x


def _rows_like(x: Any, operand: Any) -> Any:
    while has_levels(x) and operand is not None:
        x, operand = below(x), for_level_below(operand, x._structure, x.dim())
    return None if operand is None else Frame.of(x).rows_of(operand)


def _edge_taken_over(x: Any) -> GradientEdge | None:
    """If ``x`` is the output of a custom Function, say, then gradients may arrive there without passing its rows."""
    node = _C.unwrap(x).grad_fn if is_any_ragged(x) else None
    return GradientEdge(*node.next_functions[0]) if node is not None and node.name() == "UnwrapBackward" else None


def _seed(output: Any, grad: Any) -> Any:
    if not is_any_ragged(output):
        return grad
    if grad is not None:
        return _rows_like(output, grad).expand_as(output._rows)
    structure = output._structure
    is_scalar = structure.hidden and not structure.dims and output._rows.shape[1:].numel() == 1
    return torch.ones_like(output._rows) if is_scalar else None


@rule("", *getters("grad_fn"))
def grad_fn(func: Function, input: RaggedTensor) -> Any:
    if not _C.is_following(input):
        node = func(input)
    else:
        edge = _edge_taken_over(input)
        node = input._rows.grad_fn if edge is None else edge.node
    return None if node is None or node.name().endswith("AccumulateGrad") else node


@rule("", *getters("is_leaf"))
def is_leaf(func: Function, input: RaggedTensor) -> bool:
    return grad_fn(Tensor.grad_fn.__get__, input) is None  # type: ignore[union-attr]


@rule("", *getters("grad_dtype"))
def grad_dtype(func: Function, input: RaggedTensor) -> Any:
    return input._rows.grad_dtype if input._rows.is_leaf else input.dtype


@rule("requires_grad_", Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def set_requires_grad(func: Function, input: RaggedTensor, requires_grad: bool = True) -> RaggedTensor:
    if requires_grad != input.requires_grad:
        rows = unwrap(input)
        if not rows.requires_grad and view_base(rows) is not rows:  # as a view, it would follow its base
            input._rows = rows = rows.detach()
        rows.requires_grad_(requires_grad)
        _C.follow_rows(input)
    return input


@rule("detach", *getters("data"))
def detach(func: Function, input: RaggedTensor) -> RaggedTensor:
    if input._structure.items.are_stale:  # so that a module which holds one can still be moved or saved
        return wrap(func(input._rows), input._structure)
    source = None if func.__name__ == "detach" or is_compiling() else OfData(input, input._structure.items)
    return as_view(input, Batch(func(unwrap(input)), input._structure), source)


@rule("detach_")
def detach_(func: Function, input: RaggedTensor) -> RaggedTensor:
    input._rows = unwrap(input).detach()
    _C.follow_rows(input)
    return input


@rule("", Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(func: Function, input: RaggedTensor, data: RaggedTensor) -> None:
    if (
        not is_any_ragged(input)
        or not is_any_ragged(data)
        or (data.shape, data.dtype, data.device) != (input.shape, input.dtype, input.device)
    ):
        raise Refused("The data of a RaggedTensor can only be set to a RaggedTensor of its shape, dtype and device.")
    rows = _rows_like(input, data)
    unwrap(input).data, input._source = rows, None
    vars(input).pop("_data", None)


@rule("", Tensor.grad.__set__)  # type: ignore[union-attr]
def set_grad(func: Function, input: RaggedTensor, grad: Tensor | None) -> None:
    if not is_any_ragged(input) or (grad is not None and not is_any_ragged(grad)):
        raise TypeError("The grad of a RaggedTensor must be a RaggedTensor or None, and only of one.")
    unwrap(input).grad = _rows_like(input, grad)


@rule("", *getters("grad"))
def get_grad(func: Function, input: RaggedTensor) -> Tensor | None:
    rows = input._rows
    is_kept = "_retained" in vars(input) and _edge_taken_over(input) is not None
    grad = vars(input)["_retained"][0] if is_kept else rows.grad
    return None if grad is None else wrap(grad, input._structure)


@rule("retain_grad")
def retain_grad(func: Function, input: RaggedTensor) -> None:
    unwrap(input).retain_grad()
    if (edge := _edge_taken_over(input)) is not None and "_retained" not in vars(input):
        kept: list[Any] = vars(input).setdefault("_retained", [None])
        slot, structure = edge.output_nr, input._structure

        def keep(grads: Any) -> None:
            if grads[slot] is not None:
                with as_plain_tensors():
                    grad = rows_of_gradient(grads[slot], structure)
                kept[0] = grad.clone() if kept[0] is None else kept[0] + grad

        edge.node.register_prehook(keep)  # it runs after the tensor's hooks


@rule("", *getters("retains_grad"))
def retains_grad(func: Function, input: RaggedTensor) -> bool:
    return input._rows.retains_grad


def _hook_rows(input: RaggedTensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    rows, structure = unwrap(input), input._structure
    if (edge := _edge_taken_over(input)) is None:
        rows.grad_fn  # noqa: B018  (torch crashes if a view gets a hook while its node is out of date)
        return rows.register_hook(hook)

    def on_wrapper(grad: Tensor | None) -> Tensor | None:
        with as_plain_tensors():
            result = None if grad is None else hook(rows_of_gradient(grad, structure))
            return None if result is None else wrap(result, structure)

    return hook_on_edge(edge, on_wrapper)


@rule("register_hook")
def register_hook(func: Function, input: RaggedTensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    structure = input._structure

    def on_rows(rows: Tensor | None) -> Tensor | None:
        with with_rules():
            result = None if rows is None else hook(wrap(rows, structure))
        if result is not None and not is_any_ragged(result) and not structure.hidden:
            raise TypeError(f"A hook on a RaggedTensor must return one or None, but got {type(result).__name__}.")
        with as_plain_tensors():
            return None if result is None else rows_of_gradient(result, structure)

    return _hook_rows(input, on_rows)


@rule("register_post_accumulate_grad_hook")
def register_post_accumulate_grad_hook(func: Function, input: RaggedTensor, hook: Callable[[Tensor], None]) -> Any:
    structure = input._structure
    return func(unwrap(input), lambda rows: hook(wrap(rows, structure)))


@rule("backward", torch.autograd.backward)
def backward(func: Function, *args: Any, inputs: Any = None, **options: Any) -> None:
    outputs, *rest = args
    seeds = rest.pop(0) if rest else options.pop("gradient" if func is Tensor.backward else "grad_tensors", None)
    outputs = listed(outputs)
    seeds = [
        _seed(*pair) for pair in zip(outputs, [None] * len(outputs) if seeds is None else listed(seeds), strict=True)
    ]
    if inputs is not None:
        taken_over = list(filter(_edge_taken_over, listed(inputs)))
        for x in taken_over:
            retain_grad(func, x)
        options["inputs"] = [*map(_rows, listed(inputs)), *map(_edge_taken_over, taken_over)]
    outputs = [_rows(y) for y in outputs]
    with with_rules():
        torch.autograd.backward(outputs, seeds, *rest, **options)


@rule("", torch.autograd.grad)
def grad(
    func: Function, outputs: Any, inputs: Any, grad_outputs: Any = None, materialize_grads: bool = False, **options: Any
) -> tuple[Any, ...]:
    outputs, inputs = listed(outputs), listed(inputs)
    hidden = [is_any_ragged(x) and x._structure.hidden for x in (*outputs, *inputs)]
    if any(hidden) and not all(hidden) and not is_compiling():  # autograd would sum over the items
        raise unsupported(func, "with respect to a tensor that the items share")
    seeds = [None] * len(outputs) if grad_outputs is None else listed(grad_outputs)
    seeds = [_seed(*pair) for pair in zip(outputs, seeds, strict=True)]
    targets = [_edge_taken_over(x) or _rows(x) for x in inputs]
    outputs = [_rows(y) for y in outputs]
    with with_rules():
        grads = func(outputs, targets, seeds, **options)
        if materialize_grads:
            zeros = partial(torch.zeros_like, requires_grad=options["create_graph"])
            grads = [zeros(x) if g is None else g for x, g in zip(inputs, grads, strict=True)]
    return tuple(
        wrap(g, x._structure) if is_any_ragged(x) and g is not None and not is_any_ragged(g) else g
        for x, g in zip(inputs, grads, strict=True)
    )
