"""``python -m torch_ragged`` prints what was built."""

import argparse
import sys

import torch

from ._extension import _C, build_into_cache

parser = argparse.ArgumentParser("python -m torch_ragged", description="Prints what was built.")
parser.add_argument("--rebuild", action="store_true", help="compile again, as after installing the CUDA toolkit")
if parser.parse_args().rebuild:
    build_into_cache(again=True)
    sys.exit()

print(f"built for torch: {_C.torch_version}, in {_C.__file__}")
print(f"CUDA kernels: {f'built with nvcc {_C.cuda_build}' if _C.cuda_build else 'not built'}")
print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none visible'}")
print(f"CPU instruction set: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
