torch_version: str
cuda_build: str | None

def emulate_grid(blocks: int) -> None: ...
