// The kernels that compute along the rows of each item. Their tensors are contiguous.
#pragma once

#include <c10/core/ScalarType.h>

#include "core/attention.h"
#include "core/entries.h"

namespace ragged {

// Values of shape (offsets.total, width).
struct Batch {
  Offsets offsets;
  int64_t width;
  c10::ScalarType dtype;
  const void* values;
  Limits limits{};
};

enum class Reduction : int64_t { kSum, kProd, kMax, kMin, kMean, kLogSumExp, kVar };

// Float or double. An item of the (total, inner) `values` is multiplied by its (inner, columns) matrix in `other`, or,
// if `transposed`, its transpose by its rows of the (total, columns) `other`.
struct Products {
  Batch batch;
  bool transposed;
  const void* other;
  int64_t other_strides[3];  // item, row, column
  int64_t columns;
  int64_t max_rows;  // longer items are left out
  void* out;
};

// Values of shape (heads, offsets.total): for each head and item a row-major matrix, or its transpose.
struct Matrices {
  const void* data;
  Offsets offsets;
  bool transposed;
};

// Float or double. Row i of `sizes` holds the rows of a, the rows of b and the columns of b for item i.
struct BlockProducts {
  Indices sizes;
  int64_t heads;
  c10::ScalarType dtype;
  Matrices a;
  Matrices b;
  Offsets out_offsets;
  void* out;
};

// What an index outside its item means.
enum class Bounds : int64_t { kStrict, kWrapNegative, kSkip };

// Row numbers within the items of a batch: one for each row of `offsets`, or one for each element.
struct Lookup {
  Offsets offsets;
  Indices index;
  bool per_element;
  Bounds bounds;

  // The row of an item of `length` rows that index[i] means; it may be out of range.
  RAGGED_INLINE int64_t row(int64_t i, int64_t length) const {
    return index[i] + (bounds == Bounds::kWrapNegative && index[i] < 0 ? length : 0);
  }
};

// Where a device leaves a slot null, the operator is composed of other kernels or of torch's.
struct ItemKernels {
  // The kernels down to `sort` take floating-point types, and where it makes sense int64 and uint8. On a GPU they also
  // assert that the offsets are valid and keep their limits.
  // Integer sums and products are int64; all else has the values' dtype. `indices` may be null.
  void (*reduce)(Reduction reduction, const Batch& batch, double correction, void* out, int64_t* indices);
  void (*reduce_backward)(Reduction reduction, const Batch& batch, double correction, const void* result,
                          const void* grad, void* out);
  void (*softmax)(const Batch& batch, bool log, void* out);
  // The values of `batch` are the forward result.
  void (*softmax_backward)(const Batch& batch, bool log, const void* grad, void* out);
  // The CPU takes float, double and int64 only.
  void (*cumsum)(const Batch& batch, bool reverse, void* out);
  // Any real dtype. With k >= 0 the outputs have k rows an item. `out` may be null.
  void (*sort)(const Batch& batch, bool descending, int64_t k, void* out, int64_t* indices);

  // For an index that is out of range these return false on the CPU; a GPU asserts. The first takes any dtype, the
  // second float, double and their complex forms. For it, `batch` describes `out`, and its values are those to add, a
  // row for each row of the lookup.
  bool (*gather_elements)(const Batch& batch, const Lookup& lookup, void* out);
  bool (*scatter_add)(const Batch& batch, const Lookup& lookup, void* out);

  // On the CPU only. The first copies item i to the rows from firsts[i] on, and clears the rest of the `total`. It
  // returns false, with nothing written, if items overlap there or do not fit.
  bool (*place_items)(const Batch& batch, Indices firsts, int64_t total, void* out);
  void (*matmul)(const Products& products);
  void (*matmul_blocks)(const BlockProducts& products);

  // On a GPU only: asserts that the offsets are valid and keep the limits. It copies them to `narrowed`, if given.
  void (*check)(Offsets offsets, Limits limits, int32_t* narrowed);
};

struct AttentionKernels {
  // On the CPU only.
  void (*forward)(const Attention& attention);
  void (*backward)(const Attention& attention, const AttentionGrads& grads);
  // On a GPU only, whose matrix products are torch's.
  void (*weigh)(const Scores& scores);
};

}  // namespace ragged
