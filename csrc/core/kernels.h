// All that differs between devices. Kernels take raw pointers, and their outputs are not empty.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "core/item_kernels.h"
#include "plans/plan.h"

namespace ragged {

struct CopyKernels {
  void (*copy)(const Plan& plan, const Output& output);
  // inverse[permutation[i]] = i. Returns false for bad indices on the CPU; a GPU asserts.
  bool (*invert)(Indices permutation, int64_t count, int64_t* inverse);
};

struct Kernels {
  CopyKernels copy;
  SparseKernels sparse;
  ItemKernels items;
  AttentionKernels attention;
};

namespace cpu {
const Kernels& kernels();
}
namespace cuda {
const Kernels& kernels();
int compute_capability(int device);
bool is_capturing(int device);
}  // namespace cuda
namespace emulated {
const Kernels& kernels();
}

// `On(device)->copy.copy(...)` runs that device's kernel, with the device current.
class On {
 public:
  explicit On(c10::Device device);
  const Kernels* operator->() const { return kernels_; }

 private:
  const Kernels* kernels_;
  c10::OptionalDeviceGuard guard_;
};

// Of a GPU, as in 86 for 8.6. It is 0 for other devices.
int compute_capability(c10::Device device);

// Whether the device's current stream is being captured into a CUDA graph.
bool is_capturing(c10::Device device);

#ifdef RAGGED_WITH_EMULATOR
// In a build for the tests, CPU tensors take the CUDA code's path while `blocks` is positive (see test/emulator).
struct Emulation {
  int64_t blocks;  // the most for a launch whose threads stride over its work
  int capability;
  bool backwards;  // whether the last thread and block run first
};
Emulation& emulation();
#endif

// Whether the contents of index arrays on `device` are checked before a kernel runs, or by the kernel.
inline bool checks_on_host(c10::Device device) {
#ifdef RAGGED_WITH_EMULATOR
  if (emulation().blocks > 0) return false;
#endif
  return device.is_cpu();
}

}  // namespace ragged
