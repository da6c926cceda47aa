// All that differs between devices. Kernels take raw pointers, and their outputs are not empty.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "core/entries.h"
#include "plans/plan.h"

namespace ragged {

struct CopyKernels {
  void (*copy)(const Plan& plan, const Output& output);
  // inverse[permutation[i]] = i. This and the sparse kernels return false for bad indices on the CPU; a GPU asserts.
  bool (*invert)(Indices permutation, int64_t count, int64_t* inverse);
};

struct SparseKernels {
  bool (*keys)(const Entries& entries, int64_t* keys);
  bool (*gather)(const Entries& entries, const Gather& gather);
  // Copies the indices of each axis to a row of `out`, which has their type.
  bool (*copy_indices)(const Entries& entries, void* out);
  // partners[i] = the position of a[i] in b, or -1. Both must increase strictly.
  bool (*match)(const int64_t* a, int64_t a_count, const int64_t* b, int64_t b_count, int64_t* partners);
};

struct Kernels {
  CopyKernels copy;
  SparseKernels sparse;
};

namespace cpu {
const Kernels& kernels();
}
namespace cuda {
const Kernels& kernels();
}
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

// For tests: with a positive number, CPU tensors take the CUDA code's path, on a grid of at most so many blocks.
void emulate_grid(int64_t blocks);
int64_t emulated_blocks();

// Whether the contents of index arrays on `device` are checked before a kernel runs, or by the kernel.
inline bool checks_on_host(c10::Device device) {
  return device.is_cpu() && emulated_blocks() == 0;
}

}  // namespace ragged
