// Allocation, and the way from host memory to a device.
#pragma once

#include "core/checks.h"

namespace ragged {

// Uninitialised and contiguous. Sizes may be symbolic on the meta device.
Tensor allocate(const char* op, c10::SymIntArrayRef shape, const at::TensorOptions& options,
                at::MemoryFormat format = at::MemoryFormat::Contiguous);

constexpr size_t kHugePageThreshold = 4 << 20;

// Has the kernel back a large, untouched CPU tensor with huge pages: filling one is bound by page faults.
Tensor with_huge_pages(Tensor fresh);

// `leading`, then the sizes of `tensor` from dim `from` on.
Shape shape_of(std::initializer_list<SymInt> leading, const Tensor& tensor, int64_t from);

// Host memory for `count` int64 that `upload` will take to `device`.
Tensor staging_table(int64_t count, at::Device device);

// Does not wait for the copy. torch keeps pinned memory from reuse until the copy is done.
Tensor upload(const Tensor& staged, at::Device device);

}  // namespace ragged
