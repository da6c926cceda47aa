"""Tiny transformers models and their inputs. The script that writes the table of tested models builds them."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.testing import assert_close

from torch_ragged.transformers import unpad

models = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs/list_models.py")))
LM, padded = "AutoModelForCausalLM", models.padded


def tiny(family, kind="AutoModel", dtype=torch.float64, **options):
    has_no_float64 = family in ("bloom", "gemma2", "mixtral")
    return models.tiny(family, kind, **options).to(torch.float32 if has_no_float64 else dtype)


def pair(*args, **options):
    plain = tiny(*args, **options)
    return plain, unpad(copy.deepcopy(plain))


def items_of(lengths=(5, 2, 9, 3)):
    return [torch.randint(3, 40, (n,)) for n in lengths]


def alone(model, items):
    return [model(item[None]) for item in items]


def close(actual, expected, tolerance=1e-4):
    """transformers computes norms, softmax and losses in float32."""
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)
