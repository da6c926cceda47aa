import runpy

runpy.run_path("torch_ragged/_build.py")["run_setup"]("csrc")
