"""Loads the compiled extension. Its name holds the torch that it was built for.

A wheel holds several builds, and lists in builds.json the releases that each has been tested with. Any other torch gets
its own build.
"""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._appdirs import user_cache_dir  # as in torch.utils.cpp_extension, which is slow to import

_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"  # installed, or a checkout
_FILE = "_C_" + re.sub(r"\W", "_", torch.__version__) + sysconfig.get_config_var("EXT_SUFFIX")
_GET_A_COMPILER = {
    "darwin": "xcode-select --install",
    "win32": 'winget install Microsoft.VisualStudio.2022.BuildTools --override "--add '
    'Microsoft.VisualStudio.Workload.VCTools --includeRecommended", and use its developer prompt',
}.get(sys.platform, "sudo apt-get install g++ python3-dev (on Fedora: sudo dnf install gcc-c++ python3-devel)")


def _build(target: Path) -> None:
    """Compiles the shipped sources for the running torch, and replaces ``target`` only when that is done."""
    compiler = os.environ.get("CXX", "cl" if sys.platform == "win32" else "c++")  # as torch chooses it
    if not shutil.which(compiler.split()[0]):
        raise ImportError(
            f"torch_ragged must be built for torch {torch.__version__}, but there is no C++ compiler '{compiler}'. "
            f"Run: {_GET_A_COMPILER}"
        )
    # A new folder each time, since the compilers of a killed build may still be writing to the last one.
    for stale in target.parent.glob("building-*"):
        shutil.rmtree(stale, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=target.parent) as folder:
        code = f"import runpy; runpy.run_path({str(_PACKAGE / '_build.py')!r})['run_setup']({str(_SOURCES)!r})"
        done = subprocess.run(
            [sys.executable, "-c", code, "-q", "build_ext", "--build-lib=.", "--build-temp=objects"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdout=subprocess.PIPE,
        )
        if done.returncode:
            (log := target.with_name("build.log")).write_bytes(done.stdout)
            raise ImportError(
                f"torch_ragged failed to build for torch {torch.__version__}; {log} says why. It needs a C++20 "
                f"compiler and Python's headers: {_GET_A_COMPILER}"
            )
        os.replace(Path(folder, "torch_ragged", _FILE), target)


def _cached() -> Path:
    """Where a build of these sources for this torch is kept."""
    digest = hashlib.sha256(f"{torch.version.git_version} {torch.version.cuda}".encode())
    for path in [_PACKAGE / "_build.py", *sorted(_SOURCES.rglob("*.*"))]:
        digest.update(path.read_bytes())
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or user_cache_dir("torch_extensions")
    return Path(root, "torch_ragged", f"{Path(_FILE).stem}-{digest.hexdigest()[:16]}", _FILE).absolute()


def _shipped() -> Path:
    """The commit names a release in all its editions, and tells it from others' builds, whose ABI may differ."""
    listing = _PACKAGE / "builds.json"
    builds = json.loads(listing.read_text()).get(torch.version.git_version, {}) if listing.exists() else {}
    return _PACKAGE / builds.get(f"cuda{(torch.version.cuda or '').partition('.')[0]}", builds.get("cpu", _FILE))


def build_into_cache(again: bool = False) -> Path:
    from filelock import FileLock

    (target := _cached()).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name("lock")):  # the system releases it when a process dies
        if again or not target.exists():
            _build(target)
    return target


def _load() -> Any:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 11):  # a pre-release counts as its release
        raise ImportError(f"torch_ragged needs torch 2.11 or later, not {torch.__version__}. Run: pip install -U torch")
    found = [path for path in (_shipped(), _cached()) if path.exists()]
    path = max(found, key=os.path.getmtime) if found else build_into_cache()  # so a rebuild comes before a wheel's
    spec: Any = importlib.util.spec_from_file_location(f"{__package__}.{path.name.partition('.')[0]}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_C = _load()
