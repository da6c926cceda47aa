"""Compiles for the torch that is installed. pip's own environment has none, and then the first import compiles."""

import importlib.util
import runpy

import setuptools

if importlib.util.find_spec("torch"):
    runpy.run_path("torch_ragged/_build.py")["run_setup"]("csrc")
else:
    setuptools.setup()
