#!/usr/bin/env bash
# The stages of `make gpu-check`. Each has a time limit, and runs even if one before it failed.
status=0
stage() {
  echo "== $1 (at most $2 s)"
  timeout "$2" "${@:3}" || { echo "== $1 FAILED with status $?"; status=1; }
}
export PYTHONUNBUFFERED=1
on_gpu=(python -m pytest -q --tb=short -p no:cacheprovider)
OMP_NUM_THREADS=2 stage tests 160 "${on_gpu[@]}" -n 8 --dist loadgroup -k "cuda and not thread_bodies"
PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage compute-sanitizer 70 compute-sanitizer --error-exitcode 1 \
  "${on_gpu[@]}" -k "cuda and (current_stream or threads_share or every_dtype or many_entries)"
stage benchmarks 200 python -m benchmarks --device cuda --forward
exit $status
