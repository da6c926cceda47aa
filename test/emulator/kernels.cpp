// The CUDA sources, compiled for the host.
#include "cuda/kernels.cu"

#include "cuda/attention.cu"
#include "cuda/copy.cu"
#include "cuda/gather.cu"
#include "cuda/reduce.cu"
#include "cuda/reduce_backward.cu"
#include "cuda/scan.cu"
#include "cuda/sort.cu"
#include "cuda/sparse.cu"

ragged::Emulation& ragged::emulation() {
  static Emulation settings{};
  return settings;
}
