// What the operators on (values, offsets) share: a checked batch, and the operators that the others are composed of.
#pragma once

#include "core/kernels.h"
#include "core/memory.h"

namespace ragged {

// For a kernel: contiguous values, converted to `dtype`.
struct CheckedBatch : Batch {
  // A GPU checks the offsets at once only if there are no values, and else leaves that to the kernel. Each item must
  // have `shortest` rows, and `advice` says what to do about one that has not.
  CheckedBatch(const char* op, const Tensor& values, const Tensor& offsets, at::ScalarType dtype, int64_t shortest = 0,
               const char* advice = "");

  // An output with the row shape of the values.
  Tensor allocate(std::initializer_list<SymInt> leading, at::ScalarType dtype) const;
  On on_device() const { return On(tensor.device()); }

  const char* op;
  CheckedOffsets rows;
  Tensor tensor;
};

// `tensor` itself if it is contiguous and of `dtype`.
Tensor dense_as(const Tensor& tensor, at::ScalarType dtype);

// [0, rows], for an operator whose offsets are optional.
Tensor single_item(int64_t rows, at::Device device);

// A 1-D tensor, with dims of size 1 added until it broadcasts along the rows of `like`.
Tensor per_row(const Tensor& vector, const Tensor& like);

// These go through the dispatcher.
namespace call {

// Checks the offsets, and that each item has `minimum` rows.
Tensor lengths(const char* op, const Tensor& offsets, const SymInt& total, const SymInt& minimum = 0);
Tensor offsets(const Tensor& lengths);
// Of `items` items of `length` rows.
Tensor even_offsets(const SymInt& items, const SymInt& length, const Tensor& like);
Tensor spread(const Tensor& rows, const Tensor& offsets, std::optional<SymInt> total);
Tensor positions(const Tensor& offsets, std::optional<SymInt> total);
Tensor reduce(const char* op, const Tensor& values, const Tensor& offsets, const std::optional<Scalar>& initial = {});
// Without offsets, all rows are one item.
Tensor gather(const Tensor& values, const std::optional<Tensor>& offsets, const Tensor& index,
              const std::optional<Tensor>& index_offsets, Bounds bounds);
Tensor scatter_add(const Tensor& source, const std::optional<Tensor>& offsets, const Tensor& index,
                   const std::optional<Tensor>& index_offsets, Bounds bounds, const SymInt& total);

}  // namespace call
}  // namespace ragged
