#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {

const Kernels& kernels() {
  static const Kernels table{copy_kernels(), sparse_kernels(), item_kernels(), {attention, attention_backward}};
  return table;
}

#ifdef __CUDACC__
int compute_capability(int device) {
  int major = 0, minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}
#endif

}  // namespace ragged::RAGGED_GRID
