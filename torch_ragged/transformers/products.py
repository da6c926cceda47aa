"""Linear layers in a step of decoding, where a few rows meet large weights."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FEW_ROWS = range(4, 65)
_LEAST_WIDTH = 256  # on narrower models, the mode costs more than it gains


class _WeightsFirst(TorchFunctionMode):
    """As the second operand, the weights are repacked by BLAS in each call, which takes as long as the product."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or len(args) != 3:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        if type(x) is not Tensor or type(weight) is not nn.Parameter or weight.dim() != 2 or x.dim() < 2:
            return func(*args)
        out = torch.mm(weight, x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)


def for_few_rows(model: Any, count: int) -> contextlib.AbstractContextManager[Any]:
    gains = count in _FEW_ROWS and getattr(model.config, "hidden_size", 0) >= _LEAST_WIDTH
    is_plain = gains and model.device.type == "cpu" and model.dtype == torch.float32
    return _WeightsFirst() if is_plain and not torch.is_autocast_enabled("cpu") else contextlib.nullcontext()
