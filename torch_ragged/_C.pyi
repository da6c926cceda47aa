from collections.abc import Callable
from typing import Any

torch_version: str
cuda_build: str | None

def direct_call(name: str, overload: str, general: Callable[..., Any]) -> Callable[..., Any]: ...
def emulate_grid(blocks: int) -> None: ...
