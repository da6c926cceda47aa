#include "core/kernels.h"

namespace ragged {
namespace {

const Kernels& kernels_of(c10::Device device) {
  if (checks_on_host(device)) return cpu::kernels();
#ifdef RAGGED_WITH_EMULATOR
  if (device.is_cpu()) return emulated::kernels();
#endif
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

int compute_capability([[maybe_unused]] c10::Device device) {
#ifdef RAGGED_WITH_CUDA
  if (device.is_cuda()) return cuda::compute_capability(device.index());
#endif
#ifdef RAGGED_WITH_EMULATOR
  if (device.is_cpu()) return emulation().capability;
#endif
  return 0;
}

bool is_capturing([[maybe_unused]] c10::Device device) {
#ifdef RAGGED_WITH_CUDA
  if (device.is_cuda()) return cuda::is_capturing(device.index());
#endif
  return false;
}

}  // namespace ragged
