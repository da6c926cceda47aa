// What device.h and core/kernels.h declare for a real GPU alone.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/launch.h"

namespace ragged::cuda {

// CUB's segmented sorts wait for the host, or give a huge item to one block. So callers put the item in the key.
void sort_pairs(uint64_t* (&keys)[2], uint32_t* (&values)[2], int64_t count, int bits) {
  cub::DoubleBuffer<uint64_t> key_buffer(keys[0], keys[1]);
  cub::DoubleBuffer<uint32_t> value_buffer(values[0], values[1]);
  size_t bytes = 0;
  const auto run = [&](void* workspace) {
    C10_CUDA_CHECK(cub::DeviceRadixSort::SortPairs(workspace, bytes, key_buffer, value_buffer,
                                                   static_cast<uint32_t>(count), 0, bits,
                                                   c10::cuda::getCurrentCUDAStream()));
  };
  run(nullptr);  // only asks for the size
  run(Scratch<char>(bytes).data());
  keys[0] = key_buffer.Current(), keys[1] = key_buffer.Alternate();
  values[0] = value_buffer.Current(), values[1] = value_buffer.Alternate();
}

int compute_capability(int device) {
  int major = 0, minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}

bool is_capturing(int device) {
  cudaStreamCaptureStatus status{};
  C10_CUDA_CHECK(cudaStreamIsCapturing(c10::cuda::getCurrentCUDAStream(device), &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace ragged::cuda
