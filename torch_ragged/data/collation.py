"""A ``collate_fn`` for DataLoader."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from ..tensor import nested_tensor
from ..tensor.lists import ragged_dims_of_lists

Dims = Mapping[str, int | tuple[int, ...] | None]
_UNNAMED = object()


def collate(samples: Sequence[Any], jagged_dims: Dims | None = None) -> Any:
    """Joins samples, field by field. Dicts, tuples and dataclasses keep their form.

    A field's type decides what it becomes, and never its lengths: a tensor, array or list of numbers becomes a
    RaggedTensor on dim 1, a number a dense tensor, and anything else a list. ``jagged_dims`` gives fields other ragged
    dims, or None to stack them densely. It names them by path, such as ``"image"``, ``"0"`` or ``"target.boxes"``.

    The exception is a list of lists or of tensors. If those differ in length, it gets nested levels.
    """
    if len(samples) == 0:
        raise ValueError("collate: samples is empty, so the fields are unknown.")
    unused = set(jagged_dims or ())
    batch = _joined(list(samples), "", jagged_dims or {}, unused)
    if unused:
        raise ValueError(f"collate: jagged_dims names {sorted(unused)}, but the samples have no such fields.")
    return batch


def _joined(samples: list[Any], path: str, dims: Dims, unused: set[str]) -> Any:
    first = samples[0]

    def field(name: Any, get: Any) -> Any:
        return _joined(list(map(get(name), samples)), f"{path}.{name}" if path else str(name), dims, unused)

    if isinstance(first, Mapping | tuple):
        names = set(map(len if isinstance(first, tuple) else frozenset, samples))  # type: ignore[arg-type]
        if len(names) > 1:
            raise ValueError(f"collate: the samples{path and f' of {path!r}'} differ in their fields: {names}.")
        if isinstance(first, Mapping):
            return {name: field(name, operator.itemgetter) for name in first}
        if hasattr(first, "_fields"):
            return type(first)(*[field(name, operator.attrgetter) for name in first._fields])
        return tuple(field(i, operator.itemgetter) for i in range(len(first)))
    if dataclasses.is_dataclass(first):
        batch = copy.copy(first)  # not by __init__, whose checks are for one sample
        for each in dataclasses.fields(first):
            object.__setattr__(batch, each.name, field(each.name, operator.attrgetter))
        return batch
    unused.discard(path)
    try:
        return _leaf(samples, dims.get(path, _UNNAMED))
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"collate: cannot join {f'the field {path!r}' if path else 'the samples'}: {error} "
            "Name other ragged dims in jagged_dims, and hold fields in a tuple and not a list."
        ) from error


def _holds_nothing(lists: list[Any]) -> bool:
    return all(isinstance(part, list) and _holds_nothing(part) for part in lists)


def _leaf(samples: list[Any], dims: Any) -> Any:
    first = samples[0]
    if first is None and set(map(type, samples)) != {type(None)}:
        raise ValueError("some samples hold None, and others do not.")
    element = next(itertools.chain.from_iterable(samples), 0) if isinstance(first, list) else first
    while isinstance(element, list):
        element = element[0] if element else 0
    numeric = (
        element.dtype.kind in "biufc"
        if isinstance(element, np.ndarray | np.generic)
        else isinstance(element, Tensor | Number)
    )
    if not numeric:
        return samples
    if dims is _UNNAMED:
        dims = ragged_dims_of_lists(samples)[0] if isinstance(first, list) else 1
    has_levels = isinstance(dims, tuple) and dims[0] == 1 and len(dims) > 1
    if isinstance(first, list) and isinstance(element, Tensor | np.ndarray) and not has_levels:
        rows = default_collate(list(itertools.chain.from_iterable(samples)))
        samples = list(rows.split(list(map(len, samples))))
    elif not isinstance(first, list) and getattr(first, "ndim", 0) == 0:
        return torch.stack(samples) if isinstance(first, Tensor) else torch.from_numpy(np.array(samples))
    if dims is None:
        return torch.tensor(samples) if isinstance(samples[0], list) else default_collate(samples)
    # Lists that are all empty show no dtype. As int64 they can index, and they promote to any other.
    return nested_tensor(
        samples,
        dtype=torch.int64 if isinstance(samples[0], list) and _holds_nothing(samples) else None,
        jagged_dim=dims,
    )
