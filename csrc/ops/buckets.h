// Groups of items of similar size. Padded to the largest among them, each is a batch for one of torch's dense kernels.
//
// Sizes fall into classes, two for each power of two. A class is padded to less than twice each of its sizes. Classes
// share a bucket as long as that adds less than the cost of a call to it, so there is at most one bucket for each
// class.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>

#include "ops/copying.h"

namespace ragged {

// An item's sizes. Those that it does not have are 1.
using Extents = std::array<int64_t, 3>;

// Which of the sizes an operand has: (0, 0) for size 0 as its one ragged dim, or (0, 1) for a matrix of sizes 0 and 1.
struct Operand {
  int outer, inner;
  int64_t row_bytes;  // what one of its padded rows costs, in bytes moved

  bool is_matrix() const { return outer != inner; }
  int64_t rows(const Extents& sizes) const { return is_matrix() ? sizes[outer] * sizes[inner] : sizes[outer]; }
};

struct Bucket {
  int64_t first;  // its first slot
  int64_t count;
  Extents sizes;
};

class Buckets {
 public:
  // A cell is one unit of the product of an item's sizes, and costs the dense kernels `cell_bytes` of traffic.
  Buckets(const std::vector<Extents>& items, std::vector<Operand> operands, int64_t cell_bytes, at::Device device);

  auto begin() const { return buckets_.begin(); }
  auto end() const { return buckets_.end(); }
  // Whether each item's slot has its own number.
  bool in_order() const { return buckets_.size() <= 1; }
  // The item in each slot, and the slot of each item.
  Tensor order() const { return table_.narrow(0, 0, count_); }
  int64_t item_in(int64_t slot) const { return staged_.const_data_ptr<int64_t>()[slot]; }
  Tensor ranks() const { return table_.narrow(0, count_, count_); }

  // An operand's padded form is (rows, width): for each slot its lines in turn, padded. One launch each.
  Tensor allocate(int operand, int64_t lines, int64_t width, const at::TensorOptions& options) const;
  // From values of shape (lines, total, width).
  Tensor pad(int operand, const Tensor& values, const Offsets& items, const Fill& fill = {}) const;
  // To (lines, total, width), or with `by_row` to (total, lines, width).
  Tensor unpad(int operand, const Tensor& padded, const Offsets& items, int64_t lines, bool by_row = false) const;
  // A bucket's part of it: (items, lines, size, width), or (items, lines, outer size, inner size) for matrices.
  Tensor part(int operand, const Tensor& padded, const Bucket& bucket, int64_t lines) const;

 private:
  Slots slots(int operand, const Offsets& items, int64_t lines) const;

  int64_t count_;
  std::vector<Operand> operands_;
  std::vector<Bucket> buckets_;
  std::vector<int64_t> sections_;  // where each operand's columns start in the table
  Tensor staged_, table_;
};

// The length of each item as size `dim`, in `items`. Costs a GPU a sync, unless the offsets have a host copy.
void read_lengths(const char* op, const CheckedOffsets& offsets, int dim, std::vector<Extents>& items);

// Values of shape (total, *row), each with the number to pad it with.
using PaddedInputs = std::vector<std::pair<Tensor, double>>;
// From a bucket of each input, as (items, length, width), and the lengths of its items on the host.
using DenseFunction = c10::function_ref<Tensor(const std::vector<Tensor>&, const Tensor&)>;

// For a function along each item, whose result has the shape and dtype of its inputs.
Tensor map_in_buckets(const char* op, const Tensor& offsets, const PaddedInputs& inputs, DenseFunction dense);

// out = a @ b, for batches of matrices of any dtype. `out` may be float32 where the operands are of a half type.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b);

}  // namespace ragged
