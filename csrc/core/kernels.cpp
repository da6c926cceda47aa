#include "core/kernels.h"

#include <atomic>

namespace ragged {
namespace {

std::atomic<int64_t> grid_blocks{0};

const Kernels& kernels_of(c10::Device device) {
  if (device.is_cpu()) return emulated_blocks() ? emulated::kernels() : cpu::kernels();
  TORCH_CHECK(device.is_cuda(), "torch_ragged runs on the CPU and on CUDA, but got a tensor on ", device, ".");
#ifdef RAGGED_WITH_CUDA
  return cuda::kernels();
#else
  TORCH_CHECK(false, "torch_ragged was built without CUDA, but got a tensor on ", device,
              ". Install the CUDA toolkit that matches torch.version.cuda, put its nvcc on PATH or set CUDA_HOME, and "
              "rebuild from the source folder: pip install --no-build-isolation --no-deps --force-reinstall .");
#endif
}

}  // namespace

On::On(c10::Device device) : kernels_(&kernels_of(device)) {
  if (!device.is_cpu()) guard_.reset_device(device);
}

void emulate_grid(int64_t blocks) {
  grid_blocks = blocks;
}

int64_t emulated_blocks() {
  return grid_blocks.load(std::memory_order_relaxed);
}

}  // namespace ragged
