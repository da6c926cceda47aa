"""The rebuild for another torch, on a copy of the loader with one small source file, and what a package ships."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
SOURCE = """
#include <Python.h>
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
static PyModuleDef module{PyModuleDef_HEAD_INIT, "small"};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""


@pytest.fixture
def start_import(tmp_path):
    package = tmp_path / "small"
    (package / "csrc").mkdir(parents=True)
    (package / "csrc/module.cpp").write_text(SOURCE)
    (package / "_C_1_0_0.so").write_text("a build for another torch, which must not be loaded")
    for name in ("_extension.py", "_build.py"):
        shutil.copy(ROOT / "torch_ragged" / name, package)

    def start(**environment):
        return subprocess.Popen(
            [sys.executable, "-c", "from small._extension import _C; print(_C.__file__)"],
            cwd=tmp_path,
            env=os.environ | {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    return start


@pytest.mark.skipif(sys.platform == "win32", reason="kills a process group")
def test_builds_once_for_several_processes_after_a_killed_build(start_import, tmp_path):
    killed = start_import()
    while not list(tmp_path.glob("cache/*/*/building-*")):
        assert killed.poll() is None, killed.stderr.read()
        time.sleep(0.05)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    results = [process.communicate(timeout=200) for process in [start_import(), start_import()]]
    assert results[0][0] == results[1][0] and results[0][0].startswith(str(tmp_path / "cache")), results
    (line,) = "".join(errors for _, errors in results).splitlines()
    assert line.startswith("torch_ragged: building once")
    assert not list(tmp_path.glob("cache/*/*/building-*"))


def test_without_a_compiler_it_gives_the_command(start_import):
    _, errors = start_import(CXX="no-such-compiler").communicate(timeout=200)
    assert "there is no C++ compiler 'no-such-compiler'. Run: " in errors


def test_a_failed_build_keeps_the_compilers_output(start_import, tmp_path):
    (tmp_path / "small/csrc/module.cpp").write_text("#error on purpose")
    _, errors = start_import().communicate(timeout=200)
    (log,) = tmp_path.glob("cache/*/*/build.log")
    assert f"{log} says why" in errors and "#error on purpose" in log.read_text()


def test_a_wheels_build_serves_only_the_releases_that_it_lists(start_import, tmp_path):
    built = Path(start_import().communicate(timeout=200)[0].strip())
    shipped = Path(shutil.copy(built, tmp_path / "small" / built.name.replace(".", ".wheel.", 1)))
    (tmp_path / "small/builds.json").write_text(json.dumps({torch.version.git_version: {"cpu": shipped.name}}))
    built.touch()  # as after --rebuild
    assert start_import().communicate(timeout=200)[0].strip() == str(built)
    shutil.rmtree(tmp_path / "cache")
    for commit, wanted in [(torch.version.git_version, shipped.name), ("another", "no C++ compiler")]:
        (tmp_path / "small/builds.json").write_text(json.dumps({commit: {"cpu": shipped.name, "cuda1": "missing"}}))
        assert wanted in "".join(start_import(CXX="no-such-compiler").communicate(timeout=200))


def test_an_sdist_has_every_source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    wanted = {
        str(path.relative_to(source)) for folder in ("csrc", "torch_ragged") for path in (source / folder).rglob("*.*")
    }
    subprocess.run([sys.executable, "setup.py", "-q", "sdist"], cwd=source, check=True, capture_output=True)
    with tarfile.open(next(source.glob("dist/*.tar.gz"))) as archive:
        assert wanted <= {name.partition("/")[2] for name in archive.getnames()}
