"""Gradients and hooks. Rules follow the values and bypass an intermediate wrapper's node, so these must too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._private import as_plain_tensors, with_rules
from ..history import unwrap, wrap
from ..layout import like, listed, max_length, operand
from ..registry import Function, rule
from ..type import RaggedTensor


def _tracked(x: Any) -> Any:
    if not isinstance(x, RaggedTensor):
        return x
    with torch.enable_grad():
        return unwrap(x)


def _target(x: Any) -> Any:
    """What autograd delivers the gradient of ``x`` to."""
    return x if not isinstance(x, RaggedTensor) or x.is_leaf else _tracked(x)


def _seed(output: Any, grad: Any) -> Any:
    if grad is None or not isinstance(output, RaggedTensor):
        return grad
    return operand(output, grad).expand_as(output._data)


@rule("detach", Tensor.data.__get__)  # type: ignore[attr-defined]
def detach(func: Function, input: RaggedTensor) -> RaggedTensor:
    return like(input, func(input._data))


@rule("detach_")
def detach_(func: Function, input: RaggedTensor) -> RaggedTensor:
    input._data, input._tracked, input._node = input._data.detach(), None, None
    return func(input)


@rule("", Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(func: Function, input: RaggedTensor, data: RaggedTensor) -> None:
    if not isinstance(data, RaggedTensor) or (data.shape, data.dtype, data.device, data._dim) != (
        input.shape,
        input.dtype,
        input.device,
        input._dim,
    ):
        raise RuntimeError(
            "The data of a RaggedTensor can only be set to a RaggedTensor of its shape, dtype and device."
        )
    operand(input, data)  # checks the lengths
    input._data, input._tracked, input._node = data._data, None, None


@rule("", Tensor.grad.__set__)  # type: ignore[union-attr]
def set_grad(func: Function, input: RaggedTensor, grad: Tensor | None) -> None:
    if grad is not None and not isinstance(grad, RaggedTensor):
        raise TypeError("The grad of a RaggedTensor must be a RaggedTensor or None.")
    values = operand(input, grad)  # checks the lengths
    func(input, grad if grad is None or grad._dim == input._dim else like(input, values))


@rule("backward")
def backward(
    func: Function,
    input: Tensor,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    targets = None if inputs is None else [_target(x) for x in listed(inputs)]
    output, seed = _tracked(input), _seed(input, gradient)
    with with_rules():
        torch.autograd.backward(output, seed, retain_graph, create_graph, inputs=targets)


@rule("", torch.autograd.grad)
def grad(
    func: Function, outputs: Any, inputs: Any, grad_outputs: Any = None, materialize_grads: bool = False, **options: Any
) -> tuple[Any, ...]:
    outputs, inputs = listed(outputs), listed(inputs)
    if grad_outputs is not None:
        grad_outputs = [_seed(*pair) for pair in zip(outputs, listed(grad_outputs), strict=True)]
    # A ragged leaf goes by its edge, or the call would come back here.
    targets = [get_gradient_edge(x) if isinstance(x, RaggedTensor) and x.is_leaf else _tracked(x) for x in inputs]
    outputs = [_tracked(y) for y in outputs]
    with with_rules():
        grads = func(outputs, targets, grad_outputs, **options)
        if materialize_grads:
            zeros = partial(torch.zeros_like, requires_grad=options["create_graph"])
            grads = [zeros(x) if g is None else g for x, g in zip(inputs, grads, strict=True)]
    return tuple(
        like(x, g) if isinstance(x, RaggedTensor) and g is not None and not isinstance(g, RaggedTensor) else g
        for x, g in zip(inputs, grads, strict=True)
    )


@rule("register_hook")
def register_hook(func: Function, input: RaggedTensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    if input.is_leaf:
        return func(input, hook)
    rows = input._offsets, max_length(input), input._dim

    def on_values(values: Tensor | None) -> Tensor | None:
        result = None if values is None else hook(wrap(values, *rows))
        if values is None or result is None:
            return None
        if not isinstance(result, RaggedTensor):
            raise TypeError(f"A hook on a RaggedTensor must return one or None, but got {type(result).__name__}.")
        with as_plain_tensors():
            return operand(wrap(values, *rows), result)

    return _tracked(input).register_hook(on_values)


@rule("retain_grad", Tensor.retains_grad.__get__)  # type: ignore[attr-defined]
def retain_grad(func: Function, input: RaggedTensor) -> Any:
    return func(_target(input))


@rule("", Tensor.grad.__get__)  # type: ignore[union-attr]
def get_grad(func: Function, input: RaggedTensor) -> Tensor | None:
    values = input._tracked
    if values is None or not values.retains_grad:
        return input.grad
    return None if values.grad is None else like(input, values.grad)
