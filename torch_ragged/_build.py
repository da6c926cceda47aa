"""How the extension is built, by setup.py and by a rebuild for another torch. It imports nothing from the package.

It has CUDA if torch has, and an nvcc of the same major version is found.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import ninja
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension


def find_toolkit() -> tuple[str, str] | None:
    """The folder and version of a CUDA toolkit that matches torch's."""
    if torch.version.cuda is None or cpp_extension.CUDA_HOME is None:
        return None
    nvcc = shutil.which("nvcc", path=Path(cpp_extension.CUDA_HOME, "bin"))
    if nvcc is None:
        return None
    # The nvcc on PATH may be a wrapper outside the toolkit, so ask it.
    steps = subprocess.run([nvcc, "--dryrun", "-E", "any.cu"], capture_output=True, text=True, check=True).stderr
    folder = re.findall(r"_HERE_=(.*)", steps)[0]
    major, minor = re.findall(r"__CUDACC_VER_M(?:AJ|IN)OR__=(\d+)", steps)[:2]
    return (str(Path(folder).parent), f"{major}.{minor}") if torch.version.cuda.startswith(f"{major}.") else None


def extension(name: str, folder: Path) -> Extension:
    windows = sys.platform == "win32"
    # Without OpenMP, at::parallel_for is silently serial.
    openmp = {"win32": ["/openmp"], "darwin": ["-Xpreprocessor", "-fopenmp"]}.get(sys.platform, ["-fopenmp"])
    unix = ["-O3", "-g0", "-Wall", "-Wno-psabi", "-fvisibility=hidden", "-ffp-contract=off"]
    compiler = ["/O2"] if windows else unix
    nvcc = ["-O3", "--extended-lambda", "--threads=0"]
    if os.environ.get("TORCH_RAGGED_WERROR") == "1":
        compiler.append("/WX" if windows else "-Werror")
        nvcc += ["--Werror=all-warnings", "-Xptxas=--warn-on-spills,--warning-as-error"]
    linker = []
    if os.environ.get("TORCH_RAGGED_SANITIZE") == "1":
        linker = ["-fsanitize=address,undefined"]
        compiler += [*linker, "-O1", "-g1", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]
    sources = sorted(folder.rglob("*.cpp"))
    macros = [("RAGGED_TORCH_VERSION", torch.__version__), ("TORCH_ASSERT_ONLY_METHOD_OPERATORS", "1")]
    folders = [folder]
    if os.environ.get("TORCH_RAGGED_EMULATOR") == "1" and (tests := folder.with_name("test")).exists():
        folders.append(tests)  # it runs the CUDA kernels on the host, for the tests alone
        sources = sorted(tests.glob("emulator/*.cpp")) + sources
        macros.append(("RAGGED_WITH_EMULATOR", "1"))
    kind = cpp_extension.CppExtension
    if toolkit := find_toolkit():
        cpp_extension.CUDA_HOME, version = toolkit
        if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
            os.environ["TORCH_CUDA_ARCH_LIST"] = "7.5;8.0;9.0+PTX"
        sources = sorted(folder.rglob("*.cu")) + sources
        macros.append(("RAGGED_WITH_CUDA", version))
        kind = cpp_extension.CUDAExtension
    print(f"torch_ragged: building for torch {torch.__version__}, {'with' if toolkit else 'without'} CUDA")
    # As system headers, torch's own do not add warnings to ours.
    system = [] if windows else [f"-isystem{path}" for path in cpp_extension.include_paths()]
    return kind(
        name,
        [str(source) for source in sources],
        include_dirs=[str(each.resolve()) for each in folders],
        depends=[str(path) for each in folders for pattern in ("*.h", "*.cu") for path in each.rglob(pattern)],
        define_macros=macros,
        extra_link_args=linker,
        extra_compile_args={"cxx": compiler + openmp + system, "nvcc": nvcc},
    )


class Build(cpp_extension.BuildExtension):
    """Precompiles torch's headers, which would otherwise take half of the time."""

    def build_extension(self, ext: Any) -> None:
        header = Path(ext.include_dirs[0], "torch_headers.h")
        if sys.platform != "win32" and header.exists():
            folder = Path(self.build_temp, "precompiled").absolute()
            folder.mkdir(parents=True, exist_ok=True)
            self.compiler.src_extensions = [*self.compiler.src_extensions, ".h"]
            (compiled,) = self.compiler.compile(
                [str(header)],
                output_dir=str(folder),
                macros=ext.define_macros,
                include_dirs=ext.include_dirs,
                extra_postargs=ext.extra_compile_args,
            )
            # The compiler looks for the compiled form beside the header.
            for name, target in {header.name: header, f"{header.name}.gch": compiled}.items():
                (folder / name).unlink(missing_ok=True)
                (folder / name).symlink_to(target)
            ext.extra_compile_args["cxx"] += ["-include", str(folder / header.name), "-Winvalid-pch"]
        super().build_extension(ext)


def run_setup(folder: str) -> None:
    """Runs the setuptools command that is on the command line, for the sources in ``folder``."""
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # the environment may not be activated
    name = "torch_ragged._C_" + re.sub(r"\W", "_", torch.__version__)
    setup(ext_modules=[extension(name, Path(folder))], cmdclass={"build_ext": Build})
