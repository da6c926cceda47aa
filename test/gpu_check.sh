#!/usr/bin/env bash
# The stages of `make gpu-check`, the most telling first. Each has a time limit, and runs even if one before it failed.
status=0
stage() {
  echo "== $1 (at most $2 s)"
  timeout -s INT -k 5 "$2" "${@:3}" || { echo "== $1 FAILED with status $?"; status=1; }
}
export PYTHONUNBUFFERED=1 TORCHINDUCTOR_COMPILE_THREADS=1
pytest=(python -m pytest -q --tb=short -p no:cacheprovider --ignore=test/test_libraries.py)  # which needs no GPU
on_gpu="(cuda or test_gpu.py) and not emulated and not thread_bodies"
OMP_NUM_THREADS=1 stage tests 110 "${pytest[@]}" -n 14 --dist loadgroup -k "$on_gpu" -m "not compiles" test/test_gpu.py test
stage benchmarks 170 python -m benchmarks --device cuda --output docs/gpu_results.md
PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage compute-sanitizer 40 compute-sanitizer --error-exitcode 1 \
  "${pytest[@]}" test/test_gpu.py -k test_runs_on_the_current_stream
OMP_NUM_THREADS=1 stage compiled 110 "${pytest[@]}" -n 14 -k "$on_gpu" -m compiles
exit $status
