#!/usr/bin/env bash
# The stages of `make gpu-check`. Each has a time limit, and runs even if one before it failed.
status=0
stage() {
  echo "== $1 (at most $2 s)"
  timeout -s INT -k 10 "$2" "${@:3}" || { echo "== $1 FAILED with status $?"; status=1; }
}
export PYTHONUNBUFFERED=1 TORCHINDUCTOR_COMPILE_THREADS=1
pytest=(python -m pytest -q --tb=short -p no:cacheprovider)
on_gpu="cuda and not thread_bodies and not emulated"
OMP_NUM_THREADS=1 stage tests 120 "${pytest[@]}" -n 12 --dist loadgroup -k "$on_gpu" -m "not compiles"
PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage compute-sanitizer 60 compute-sanitizer --error-exitcode 1 \
  "${pytest[@]}" -k "test_runs_on_the_current_stream or (cuda and test_threads_share_items_and_rows)"
stage benchmarks 150 python -m benchmarks --device cuda --forward \
  '^(nested_tensor|to_padded|from_padded|pack.*|pad_packed|sum|softmax): (hist|prot)|^attention, .*(1,024|median 100)|build and pad|200 MB|1,000|(sparse|dense), 10 million'
OMP_NUM_THREADS=1 stage compiled 90 "${pytest[@]}" -n 12 -k "$on_gpu" -m compiles
exit $status
