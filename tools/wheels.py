"""Makes a wheel in dist/ that needs no compiler: ``python tools/wheels.py [release ...]``, from the repository's root.

It holds a build for each minor release of torch, which serves another patch release only if it passes the tests there.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

RELEASES = ["2.11.0", "2.13.0", "2.14.1", "2.14.0"]  # each minor one is built for its first
TESTS = [f"test/test_{name}.py" for name in ("padded", "reduce", "attention", "sparse", "tensor_training")]
TORCHS_OWN = ["libtorch*", "libc10*", "libcudart*"]
WORK = Path("build/wheels", sys.implementation.cache_tag).absolute()


def run(*command: object, **environment: str) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThis command has failed: {done.args}")
    return done.stdout


def python_with(release: str) -> Path:
    python = WORK / f"torch-{release}" / "bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", python.parents[1])
    needs = ["numpy", "ninja", "setuptools>=77", "pytest", "hypothesis", "expecttest"]
    run(python, "-m", "pip", "install", "-q", f"torch=={release}", *needs)
    return python


def build(python: Path, release: str, kind: str, package: Path) -> str:
    """Gives the name of the file, which it puts into ``package``."""
    needs = "" if kind == "cpu" else "assert build['find_toolkit'](), 'no CUDA toolkit matches this torch'"
    code = f"import runpy; build = runpy.run_path('torch_ragged/_build.py')\n{needs}\n"
    code += f"build['run_setup']('csrc', '{release}_for_{kind}')"
    folder = WORK / f"{release}-{kind}"
    options = [f"--build-lib={folder}", f"--build-temp={os.path.relpath(folder)}/objects"]
    run(python, "-c", code, "-q", "build_ext", *options, TORCH_RAGGED_CUDA=str(int(kind != "cpu")))
    (file,) = folder.glob("torch_ragged/_C_*")
    return Path(shutil.copy(file, package)).name


def passes_tests(python: Path, package: Path) -> bool:
    """From the tests' folder, so that the checkout's package is not found first."""
    tests = [Path(path).name for path in TESTS]
    command = [str(python), "-m", "pytest", "-qx", "-m", "not compiles and not large", "-k", "not emulated", *tests]
    return subprocess.run(command, cwd="test", env=os.environ | {"PYTHONPATH": str(package.parent)}).returncode == 0


def add_builds(package: Path, releases: list[str], with_cuda: bool) -> None:
    listing: dict[str, dict[str, str]] = {}

    def note(commit: str, builds: dict[str, str]) -> None:
        listing[commit] = builds
        (package / "builds.json").write_text(json.dumps(listing, indent=2))

    for _, group in itertools.groupby(releases, lambda release: release.split(".")[:2]):
        builds: dict[str, str] = {}
        for release in group:
            python = python_with(release)
            commit, cuda = run(python, "-c", "import torch.version as v; print(v.git_version, v.cuda)").split()
            kinds = ["cpu", *[f"cuda{cuda.partition('.')[0]}"] * (with_cuda and cuda != "None")]
            if builds:
                note(commit, builds)
                if passes_tests(python, package):
                    continue
            builds = {kind: build(python, release, kind, package) for kind in kinds}
            note(commit, builds)
            if not passes_tests(python, package):
                sys.exit(f"The build for torch {release} fails its tests.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    parser.add_argument("--cuda", action="store_true", help="add builds with CUDA, which need the toolkit")
    options = parser.parse_args()
    os.environ.pop("TORCH_RAGGED_EMULATOR", None)
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        folder, wheel = Path(name), [sys.executable, "-m", "wheel"]
        # By way of an sdist, so that no build of the checkout gets in.
        run(sys.executable, "-m", "build", "--outdir", folder / "pure")
        run(*wheel, "unpack", *folder.glob("pure/*.whl"), "--dest", folder / "unpacked")
        (contents,) = folder.glob("unpacked/*")
        add_builds(contents / "torch_ragged", options.releases, options.cuda)
        for cache in contents.rglob("__pycache__"):
            shutil.rmtree(cache)
        python, platform = (
            "cp{}{}".format(*sys.version_info),
            sysconfig.get_platform().replace("-", "_").replace(".", "_"),
        )
        (about,) = contents.glob("*.dist-info/WHEEL")
        about.write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {python}-{python}-{platform}\n")
        Path("dist").mkdir(exist_ok=True)
        print(run(*wheel, "pack", contents, "--dest-dir", folder if sys.platform == "linux" else "dist"))
        if sys.platform == "linux":
            excluded = [f"--exclude={pattern}" for pattern in TORCHS_OWN]
            run(sys.executable, "-m", "auditwheel", "repair", *excluded, "--wheel-dir=dist", *folder.glob("*.whl"))


if __name__ == "__main__":
    main()
