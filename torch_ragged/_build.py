"""How the extension is built, by setup.py and by a rebuild for another torch. It imports nothing from the package.

It has CUDA if torch has, an nvcc of the same major version is found, and TORCH_RAGGED_CUDA is not 0.
"""

import contextlib
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ninja
import torch
from setuptools import Extension, setup

logging.disable(logging.WARNING)  # torch warns of what is fine for a build, such as no GPU
from torch.utils import cpp_extension  # noqa: E402

# The files of these folders are compiled as so many units, since most of a small file's time goes to torch's headers.
UNITS = {"ops": 2, "core": 1, "cpu": 1, "python": 1}
BYTES_FOR_A_JOB = 2 << 30


def find_toolkit() -> tuple[str, str] | None:
    """The folder and version of a CUDA toolkit that matches torch's."""
    if torch.version.cuda is None or cpp_extension.CUDA_HOME is None or os.environ.get("TORCH_RAGGED_CUDA") == "0":
        return None
    nvcc = shutil.which("nvcc", path=Path(cpp_extension.CUDA_HOME, "bin"))
    if nvcc is None:
        return None
    # The nvcc on PATH may be a wrapper outside the toolkit, so ask it.
    asked = subprocess.run([nvcc, "--dryrun", "-E", "any.cu"], capture_output=True, text=True)
    steps = asked.stderr
    if asked.returncode:
        print(f"{nvcc} fails: {steps}\nTo build without CUDA, set TORCH_RAGGED_CUDA=0.")
        sys.exit(1)
    folder = re.findall(r"_HERE_=(.*)", steps)[0]
    major, minor = re.findall(r"__CUDACC_VER_M(?:AJ|IN)OR__=(\d+)", steps)[:2]
    return (str(Path(folder).parent), f"{major}.{minor}") if torch.version.cuda.startswith(f"{major}.") else None


def extension(name: str, folder: Path) -> Extension:
    windows = sys.platform == "win32"
    unix = ["-O3", "-g0", "-Wall", "-Wno-psabi", "-fvisibility=hidden", "-ffp-contract=off", "-fopenmp-simd"]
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
    # As system headers, torch's own do not add warnings to ours.
    system = [] if windows else [f"-isystem{path}" for path in cpp_extension.include_paths()]
    return kind(
        name,
        [str(source) for source in sources],
        include_dirs=[str(each.resolve()) for each in folders],
        depends=[str(path) for each in folders for pattern in ("*.h", "*.cpp", "*.cu") for path in each.rglob(pattern)],
        define_macros=macros,
        extra_link_args=linker,
        extra_compile_args={"cxx": compiler + system, "nvcc": nvcc},
    )


def job_count() -> int:
    """One for each core, as far as the memory goes."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if sys.platform == "win32":
        return cores
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(1, min(cores, memory // BYTES_FOR_A_JOB))


def grouped(sources: list[str], root: Path, folder: Path) -> list[str]:
    """With units in ``folder`` in the place of the files that they include."""
    units = []
    for name, count in UNITS.items():
        files = [path for path in map(Path, sources) if path.resolve().parent == root / name and path.suffix == ".cpp"]
        sources = [source for source in sources if Path(source) not in files]
        for number in range(count if files else 0):
            unit, own = folder / f"{name}{number}.cpp", files[number::count]
            text = "".join(f'#include "{name}/{path.name}"\n' for path in own)
            if not unit.exists() or unit.read_text() != text:  # or it would be compiled again
                unit.write_text(text)
            units.append(os.path.relpath(unit))
    return sources + units


@contextlib.contextmanager
def progress(label: str) -> Iterator[None]:
    """Shows one line in the place of ninja's output, unless that ends in a failure."""
    lines: list[str] = []
    (reading, writing), output = os.pipe(), os.dup(1)

    def follow() -> None:
        with open(reading, errors="replace") as pipe:
            for line in pipe:
                lines.append(line)
                if (step := re.match(r"\[(\d+)/(\d+)\]", line)) and step[2] != "1" and sys.stderr.isatty():
                    print(f"\r{label} {step[0]}", end="", file=sys.stderr, flush=True)

    print(label, end="", file=sys.stderr, flush=True)
    (reader := threading.Thread(target=follow)).start()
    os.dup2(writing, 1)
    os.close(writing)
    try:
        yield
        has_failed = False
    except BaseException:
        has_failed = True
        raise
    finally:
        os.dup2(output, 1)
        os.close(output)
        reader.join()
        print(file=sys.stderr, flush=True)
        if has_failed:
            print("".join(line for line in lines if not re.match(r"\[\d+/\d+\]", line)), flush=True)


class Build(cpp_extension.BuildExtension):
    def build_extension(self, ext: Any) -> None:
        os.environ.setdefault("MAX_JOBS", str(job_count()))
        root, folder = Path(ext.include_dirs[0]), Path(self.build_temp, "generated").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        has_cuda = any(source.endswith(".cu") for source in ext.sources)
        ext.sources = grouped(ext.sources, root, folder)
        label = f"torch_ragged: building once for torch {torch.__version__}, {'with' if has_cuda else 'without'} CUDA"
        is_first = not Path(self.get_ext_fullpath(ext.name)).exists()
        with progress(f"{label} (some minutes)" if is_first else "torch_ragged: compiling what has changed"):
            if sys.platform != "win32" and (root / "torch_headers.h").exists():
                self.compile_for_each_instruction_set(ext, folder)
                self.precompile(ext, root / "torch_headers.h", folder)
            super().build_extension(ext)

    def compile_alone(self, ext: Any, source: str, folder: Path, *flags: str) -> str:
        options = ext.extra_compile_args | {"cxx": [*ext.extra_compile_args["cxx"], *flags]}
        return self.compiler.compile(
            [source], str(folder), macros=ext.define_macros, include_dirs=ext.include_dirs, extra_postargs=options
        )[0]

    def compile_for_each_instruction_set(self, ext: Any, folder: Path) -> None:
        """clang's pragma for a target misses inherited constructors, so it gets flags.

        These objects are linked last, so that an inline function which others have too keeps the baseline instructions.
        """
        version = subprocess.run([*cpp_extension.get_cxx_compiler().split(), "--version"], capture_output=True).stdout
        for source in sorted(ext.sources) if b"clang" in version and platform.machine() == "x86_64" else ():
            if target := re.search(r'RAGGED_TARGET\("(.*)"\)', Path(source).read_text()):
                ext.sources.remove(source)
                ext.extra_objects.append(
                    self.compile_alone(ext, source, folder, *[f"-m{x}" for x in target[1].split(",")])
                )

    def precompile(self, ext: Any, header: Path, folder: Path) -> None:
        self.compiler.src_extensions = [*self.compiler.src_extensions, ".h"]
        compiled = self.compile_alone(ext, str(header), folder)
        # The compiler looks for the compiled form beside the header.
        for name, target in {header.name: str(header), f"{header.name}.gch": compiled}.items():
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(target)
        ext.extra_compile_args["cxx"] += ["-include", str(folder / header.name), "-Winvalid-pch"]


def run_setup(folder: str, suffix: str = torch.__version__) -> None:
    """Runs the setuptools command that is on the command line, for the sources in ``folder``."""
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR  # the environment may not be activated
    name = "torch_ragged._C_" + re.sub(r"\W", "_", suffix)
    setup(ext_modules=[extension(name, Path(folder))], cmdclass={"build_ext": Build})
