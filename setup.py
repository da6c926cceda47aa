import runpy
from pathlib import Path

runpy.run_path("torch_ragged/_build.py")["run_setup"](Path("csrc"))
