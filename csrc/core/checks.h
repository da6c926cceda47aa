// Checks of sizes, tensors and offsets. `op` is the operator that an error names.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/portable.h"

namespace ragged {

using at::Tensor;
using c10::Scalar;
using c10::SymInt;
using Shape = c10::SmallVector<SymInt, 6>;

// These raise on overflow.
int64_t checked_product(const char* op, at::IntArrayRef sizes);
SymInt checked_sum(const char* op, const SymInt& a, const SymInt& b);

// The same for two sizes, fast enough for each item of a long list.
inline void add_size(const char* op, SymInt& total, const SymInt& size) {
  const bool plain = !total.is_heap_allocated() && !size.is_heap_allocated();
  if (C10_LIKELY(plain && size.as_int_unchecked() <= INT64_MAX - total.as_int_unchecked())) {
    total = SymInt(SymInt::UNCHECKED, total.as_int_unchecked() + size.as_int_unchecked());
  } else {
    total = checked_sum(op, total, size);
  }
}

// For a symbolic size, "true" becomes an assertion in the graph.
inline bool expect_equal(const SymInt& a, const SymInt& b) {
  if (C10_LIKELY(!a.is_heap_allocated() && !b.is_heap_allocated())) return a.as_int_unchecked() == b.as_int_unchecked();
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

inline bool is_plain(const Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
}

inline bool is_kernel_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
}

void check_plain(const char* op, const char* name, const Tensor& tensor, int64_t min_dims);
void check_same_device(const char* op, const char* a_name, const Tensor& a, const char* b_name, const Tensor& b);
void check_index_dtype(const char* op, const char* name, const Tensor& tensor);
// `tensor` must have `shape`, and the dtype and device of `like`.
void check_like(const char* op, const char* name, const Tensor& tensor, const Tensor& like, c10::SymIntArrayRef shape);
std::optional<int64_t> checked_total(const char* op, const std::optional<SymInt>& total_length);
void check_host_offsets(const char* op, const char* name, const Offsets& offsets);
int64_t checked_size(const char* op, const char* name, const SymInt& size);

// A 1-D tensor of int64 or int32, contiguous.
struct IndexVector : Indices {
  IndexVector() = default;
  IndexVector(const char* op, const char* name, const Tensor& tensor);
  int64_t size() const { return tensor.size(0); }

  Tensor tensor;
};

// Offsets that are checked at once on the CPU. On a GPU, the kernel that reads them checks them.
struct CheckedOffsets : Offsets {
  // Without `total`, the last offset stands for it, which costs a GPU a sync unless there is a host copy.
  CheckedOffsets(const char* op, const Tensor& offsets, std::optional<int64_t> total, const char* name = "offsets");
  // For the rows of `values`.
  CheckedOffsets(const char* op, const Tensor& values, const Tensor& offsets);

  // For kernels that do not check them as they go. Does nothing on the CPU.
  void check_on_device(Limits limits = {}, int32_t* narrowed = nullptr) const;
  // Costs a GPU a sync, unless there is a host copy.
  int64_t longest(const char* op) const;
  // Raises on the CPU if an item has more than `limit` rows.
  void check_lengths(const char* op, int64_t limit, const char* limit_name, const char* advice) const;

  Tensor tensor;
};

}  // namespace ragged
