#include "core/kernels.h"

#include <atomic>

namespace ragged {
namespace {

std::atomic<int64_t> grid_blocks{0};
std::atomic<int> grid_capability{0};

const Kernels& kernels_of(c10::Device device) {
  if (device.is_cpu()) return emulated_blocks() ? emulated::kernels() : cpu::kernels();
  TORCH_CHECK(device.is_cuda(), "torch_ragged runs on the CPU and on CUDA, but got a tensor on ", device, ".");
#ifdef RAGGED_WITH_CUDA
  return cuda::kernels();
#else
  TORCH_CHECK(false, "torch_ragged was built without CUDA, but got a tensor on ", device,
              ". Install the CUDA toolkit that matches torch.version.cuda, put its nvcc on PATH or set CUDA_HOME, and "
              "run: python -m torch_ragged --rebuild");
#endif
}

}  // namespace

On::On(c10::Device device) : kernels_(&kernels_of(device)) {
  if (!device.is_cpu()) guard_.reset_device(device);
}

void emulate_grid(int64_t blocks, int capability) {
  grid_blocks = blocks;
  grid_capability = capability;
}

int compute_capability(c10::Device device) {
#ifdef RAGGED_WITH_CUDA
  if (device.is_cuda()) return cuda::compute_capability(device.index());
#endif
  return device.is_cpu() ? grid_capability.load(std::memory_order_relaxed) : 0;
}

int64_t emulated_blocks() {
  return grid_blocks.load(std::memory_order_relaxed);
}

}  // namespace ragged
