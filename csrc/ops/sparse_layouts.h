// One description for all five sparse layouts, and the conversions that work on it.
#pragma once

#include "ops/sparse_indices.h"

namespace ragged {

// How a sparse tensor of `size` is cut into entries. The grid of entries has the dims (*batch, compressed, plain), in
// blocks, or those of COO. An entry's values have the dims (*block, *dense).
struct Format {
  explicit Format(const Tensor& sparse);

  bool is_coo() const { return layout == at::kSparse; }
  bool by_columns() const { return layout == at::kSparseCsc || layout == at::kSparseBsc; }
  bool batched() const { return !is_coo() && sparse_dims > 2; }
  Shape grid() const;
  Shape entry_shape() const;
  Format resized(at::IntArrayRef size) const;
  // A view of `dense`, which broadcasts to `size`, with the dims (*grid, *block, *dense).
  Tensor tiled(const Tensor& dense) const;
  bool operator==(const Format& other) const;

  at::Layout layout;
  at::DimVector size;
  int64_t sparse_dims;  // with the batch dims
  at::DimVector block;
  at::ScalarType index_dtype;
};

// A sparse tensor taken apart. A batched one has a COO pattern over its grid.
struct Parts {
  Format format;
  Pattern pattern;
  Tensor values;  // (entries, *block, *dense)
  bool coalesced;
};

// Neither of these tracks gradients. `assemble` shares memory with the parts.
Parts take_apart(const Tensor& sparse);
Tensor assemble(const Parts& parts);

// The entries' places in the grid, as int64 of shape (grid dims, entries).
Tensor coordinates(const Pattern& pattern);

// Repeats the entries along the sparse dims that broadcast to `size`. Its indices are fresh.
Parts broadcast(const Parts& parts, at::IntArrayRef size);

// COO of `dims` dims, the first `sparse_dims` of them sparse, with blocks and dense dims split up as that needs.
struct Elements {
  Pattern pattern;
  Tensor values;
};
Elements split_entries(const Parts& parts, int64_t dims, int64_t sparse_dims);

// The reverse, for distinct elements. Its entries are those of `kept`, or else just those that the elements need.
Parts group_elements(const Elements& elements, const Format& format, const std::optional<Pattern>& kept);

}  // namespace ragged
