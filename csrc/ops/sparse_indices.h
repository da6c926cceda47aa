// Operators on the index arrays of sparse tensors.
#pragma once

#include "core/checks.h"

namespace ragged {

constexpr const char* kSparseMul = "sparse_mul";  // the name in messages

// Where the entries of a sparse tensor are. Nothing is checked until a function below reads it.
struct Pattern {
  std::optional<Tensor> compressed;  // (size[0] + 1,) for CSR, and none for COO
  Tensor indices;                    // (entries,) for CSR, and (dims, entries) for COO
  Shape size;                        // of the sparse dims

  SymInt count() const { return indices.sym_size(-1); }
  int64_t dims() const { return size.size(); }
};

// values * dense[entries], or without values just dense[entries]. `dense` broadcasts to the pattern and the values.
Tensor gather_mul(const Tensor& dense, const Pattern& pattern, const std::optional<Tensor>& values = std::nullopt);

// The position of each entry in a contiguous tensor of `shape`, whose dims of size 1 broadcast.
Tensor flat_positions(const Pattern& pattern, c10::SymIntArrayRef shape);

// A copy of the indices that shares no memory with them. It checks their range.
Pattern checked_copy(const Pattern& pattern);

// The product of two tensors with sorted, distinct entries and one size.
std::pair<Pattern, Tensor> mul_matching(const Pattern& a, const Tensor& a_values, const Pattern& b,
                                        const Tensor& b_values);

// `tensor` with dims of size 1 inserted at `at` until it has `dims` dims.
Tensor with_dims(Tensor tensor, int64_t dims, int64_t at = 0);

}  // namespace ragged
