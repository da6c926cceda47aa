"""Loads the compiled extension, which works only with the release of torch that it was built for."""

import torch

_ADVICE = "Rebuild it from the source folder: pip install --no-build-isolation --no-deps --force-reinstall ."

try:
    from . import _C
except ImportError as error:
    raise ImportError(f"torch_ragged's extension does not load with torch {torch.__version__}. {_ADVICE}") from error

if _C.torch_version.split(".")[:2] != torch.__version__.split(".")[:2]:
    raise ImportError(f"torch_ragged was built for torch {_C.torch_version}, not {torch.__version__}. {_ADVICE}")
