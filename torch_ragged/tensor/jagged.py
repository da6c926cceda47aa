"""What code that is written for torch's jagged tensors asks of one, private names included."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._private import name_ragged_size
from .dispatch import asking_module

# These parts of torch treat a nested tensor by its public methods, or refuse it clearly.
_TAKE_ANY_NESTED = ("torch.nested", "torch.nn.attention.flex_attention", "torch.utils.data")
# To these, lengths beside the offsets mean that the rows have gaps, and then their slices would keep all rows.
_READ_LENGTHS_AS_GAPS = ("torch.nested.", "tensordict.")


def _asker() -> str:
    if is_dynamo_compiling():
        from . import tracing

        return tracing.caller()[0]
    return asking_module(2)


def asks_for_gaps() -> bool:
    return not is_dynamo_compiling() and asking_module(2).startswith(_READ_LENGTHS_AS_GAPS)


class JaggedAccessors:
    """A base of RaggedTensor."""

    @property
    def is_nested(self: Any) -> bool:
        """True outside ``per_item``. torch's own code is told False, since it would take its paths for its own type."""
        asker = _asker()
        is_torch = asker.partition(".")[0] == "torch" and not asker.startswith(_TAKE_ANY_NESTED)
        return not is_torch and self._is_batch()

    @property
    def _ragged_idx(self: Any) -> int:
        dim = self.ragged_dim
        if not isinstance(dim, int):
            raise TypeError(f"Code for torch's jagged tensors takes one ragged dim, but this batch has the dims {dim}.")
        if not is_dynamo_compiling() and self._structure.batch_dim != 0:
            raise TypeError("Code for torch's jagged tensors takes the batch as dim 0. Transpose it back first.")
        return dim

    @_ragged_idx.setter
    def _ragged_idx(self: Any, dim: int) -> None:
        if dim != self._ragged_idx:
            raise ValueError(f"_ragged_idx is {self._ragged_idx}, and cannot be set to {dim}. Use transpose.")

    @property
    def _values(self: Any) -> Tensor:
        self._ragged_idx  # noqa: B018  (raises unless one of torch's could be built from the values)
        return self.values()

    @property
    def _offsets(self: Any) -> Tensor:
        return name_ragged_size(self.offsets())

    @property
    def _lengths(self) -> None:
        """The rows have no gaps."""

    @property
    def _metadata_cache(self) -> dict[str, Any]:
        return {}

    def _get_max_seqlen(self: Any) -> int:
        return self.padded_shape[self._ragged_idx]

    def _get_min_seqlen(self: Any) -> int:
        return self.lengths().min().item() if len(self) else 0

    _max_seqlen = _maybe_max_seqlen = property(_get_max_seqlen)
    _min_seqlen = _maybe_min_seqlen = property(_get_min_seqlen)
