"""``python -m torch_ragged`` prints what was built."""

import torch

from . import _C

print(f"built for torch: {_C.torch_version} (running {torch.__version__})")
print(f"CUDA kernels: {f'built with nvcc {_C.cuda_build}' if _C.cuda_build else 'not built'}")
print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none visible'}")
print(f"CPU instruction set: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
