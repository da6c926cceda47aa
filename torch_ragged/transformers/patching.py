"""Changes a model in place, and changes it back."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from .._private import REPLICATE
from .attention import NAME
from .flat import flat_forward, has_shortcut
from .forward import is_unpadded, unpadded_forward
from .generation import unpadded_generate
from .trainer import evaluate_on_padded_batches

Model = TypeVar("Model")


def unpad(model: Model) -> Model:
    """Changes ``model`` in place to skip padding, and returns it. Its weights and ``state_dict`` stay as they are.

    It then takes a tokenizer's padded output, or RaggedTensors, and returns its outputs in the same form. ``model`` is
    a transformers model, a pipeline, or a module that holds one, such as a ``PeftModel`` or a ``SentenceTransformer``.
    """
    for module in _models_in("unpad", model):
        if not is_unpadded(module):
            _replace_methods(module)
        config = module.config
        # Eager attention may do what the others cannot, and older models choose their code by this name.
        if config._attn_implementation not in (None, "eager", NAME) and module._can_set_attn_implementation():
            module._attention_before_unpad = config._attn_implementation
            config._attn_implementation_internal = NAME
        for layer in filter(has_shortcut, module.modules()):
            if "forward" not in vars(layer):
                _replace_methods(layer)
    evaluate_on_padded_batches()
    return model


def restore(model: Model) -> Model:
    """Undoes ``unpad`` in place, and returns ``model``."""
    for module in _models_in("restore", model):
        for layer in module.modules():
            if getattr(vars(layer).get("forward"), "func", None) is flat_forward:
                del layer.forward, vars(layer)[REPLICATE]
        for name, ours in {"forward": unpadded_forward, "generate": unpadded_generate}.items():
            method: Any = vars(module).get(name)
            if getattr(method, "func", None) is ours:
                _put_back(module, name, method.args[1])
        if is_unpadded(module):
            raise RuntimeError(
                f"restore: another library has wrapped the forward of this {type(module).__name__} since unpad. Undo "
                "that first, as with accelerator.unwrap_model(model, keep_fp32_wrapper=False)."
            )
        for name in (REPLICATE, "_had_own_forward", "_failed_shortcuts", "_said_by_unpad"):
            vars(module).pop(name, None)
        before = vars(module).pop("_attention_before_unpad", "sdpa")
        if module.config._attn_implementation == NAME:
            module.config._attn_implementation_internal = before
    return model


def _models_in(caller: str, given: Any) -> list[Any]:
    """Inner models too: each serves the calls that reach it padded, such as those of an encoder in ``generate``."""
    root = given if isinstance(given, nn.Module) else getattr(given, "model", None)
    models = [x for x in root.modules() if isinstance(x, PreTrainedModel)] if isinstance(root, nn.Module) else []
    if not models:
        raise TypeError(
            f"{caller}: model must be or hold a transformers model, but is a {type(given).__name__}. "
            "For any other model, use torch_ragged.per_item."
        )
    return models


def _replace_methods(module: Any) -> None:
    """With partials, which deepcopy and pickle bind to the copy."""
    setattr(module, REPLICATE, partial(replica_of, module))
    if has_shortcut(module):
        module.forward = partial(flat_forward, module, _method(module, "forward"))
        return
    signature, function = inspect.signature(module.forward), inspect.unwrap(module.forward)
    module._had_own_forward = not getattr(function, "__module__", "").startswith("transformers.")
    module.forward = partial(unpadded_forward, module, _method(module, "forward"), signature)
    module.forward.__signature__ = signature
    if module.can_generate():
        module.generate = partial(unpadded_generate, module, _method(module, "generate"))


def _method(module: Any, name: str) -> Callable[..., Any]:
    return vars(module).get(name) or partial(_of_class, module, name)


def _of_class(module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(module), name)(module, *args, **kwargs)


def _put_back(module: Any, name: str, method: Any) -> None:
    if getattr(method, "func", None) in (_of_class, getattr(type(module), name)):
        delattr(module, name)
    else:
        setattr(module, name, method)


def replica_of(module: Any) -> Any:
    replica = getattr(type(module), REPLICATE)(module)
    for name in ("forward", "generate"):
        vars(replica).pop(name, None)
    _replace_methods(replica)
    return replica
