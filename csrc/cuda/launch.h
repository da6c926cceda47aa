// Launching kernels. They reach CUDA through device.h alone, which the tests replace to run them on the host.
#pragma once

#include "core/kernels.h"

#ifdef __CUDACC__
#include "cuda/device.h"
#else
#include "emulator/device.h"
#endif

namespace ragged::RAGGED_GRID {

// Memory for kernels on the current stream. It may be freed while they are queued: reuse comes later on that stream.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(allocator()->allocate(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  c10::DataPtr memory_;
};

template <class Body>
struct Strided {
  int64_t count;
  Body body;

  RAGGED_DEVICE void operator()(int64_t thread, int64_t threads) const {
    for (int64_t i = thread; i < count; i += threads) body(i);
  }
};

// Runs `body(i)` for each i below `count`.
template <class Body>
void for_each(int64_t count, const Body& body) {
  if (count > 0) launch(count, Strided<Body>{count, body});
}

// The least n with 2^n >= count.
inline int bits_for(int64_t count) {
  int bits = 0;
  while (bits < 63 && (int64_t{1} << bits) < count) ++bits;
  return bits;
}

RAGGED_DEVICE void check_item(const Offsets& offsets, int64_t i, const Limits& limits) {
  RAGGED_ASSERT(offsets.valid(i), "offsets must rise from 0 to the number of rows");
  if (i == offsets.items) return;
  RAGGED_ASSERT(offsets.length(i) >= limits.shortest, "an item has too few rows");
  RAGGED_ASSERT(offsets.length(i) <= limits.longest, "an item exceeds the mask or the maximum");
}

CopyKernels copy_kernels();
SparseKernels sparse_kernels();
void reduce(Reduction reduction, const Batch& batch, double correction, void* out, int64_t* indices);
void reduce_backward(Reduction reduction, const Batch& batch, double correction, const void* result, const void* grad,
                     void* out);
void softmax(const Batch& batch, bool log, void* out);
void softmax_backward(const Batch& batch, bool log, const void* grad, void* out);
void cumsum(const Batch& batch, bool reverse, void* out);
void sort(const Batch& batch, bool descending, int64_t k, void* out, int64_t* indices);
bool gather_elements(const Batch& batch, const Lookup& lookup, void* out);
bool scatter_add(const Batch& batch, const Lookup& lookup, void* out);
void weigh(const Scores& scores);

}  // namespace ragged::RAGGED_GRID
