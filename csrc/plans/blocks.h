// Plans for items that differ in several dims. Their values are (lines, total, *row), with each item's block flattened
// in row-major order, and their padded form is (items, lines, *extents, *row).
#pragma once

#include "plans/run.h"

namespace ragged {

constexpr int kMaxBlockDims = 8;

struct Blocks {
  Indices sizes;  // (items, dims)
  Offsets offsets;
  int64_t dims;
  int64_t extents[kMaxBlockDims];

  RAGGED_INLINE int64_t size(int64_t item, int64_t d) const { return clamp(sizes[item * dims + d], 0, extents[d]); }

  RAGGED_INLINE int64_t checks() const { return offsets.items + 1; }
  RAGGED_INLINE bool valid(int64_t item) const {
    for (int64_t d = 0; d < dims && item < offsets.items; ++d) {
      if (sizes[item * dims + d] != size(item, d)) return false;
    }
    return offsets.valid(item);
  }
};

// Element (p0, p1, ...) of output block i is row starts[i] + p0 * strides[i][0] + p1 * strides[i][1] + ... of the
// values.
struct TakeBlocksPlan : Blocks {
  Rows values;
  Indices starts;
  Indices strides;  // (items, dims)

  RAGGED_INLINE Uneven groups() const { return {offsets}; }

  // Whether the item's first and last rows exist.
  RAGGED_INLINE bool inside(int64_t item) const {
    if (offsets.length(item) == 0) return true;
    int64_t lowest = starts[item], highest = lowest;
    if (!within(lowest, values.count)) return false;
    for (int64_t d = 0; d < dims; ++d) {
      const int64_t steps = size(item, d) - 1, stride = strides[item * dims + d];
      if (steps <= 0) continue;
      if (stride > (values.count - 1 - highest) / steps || stride < -lowest / steps) return false;
      (stride < 0 ? lowest : highest) += steps * stride;
    }
    return true;
  }

  RAGGED_INLINE bool valid(int64_t item) const {
    return Blocks::valid(item) && (item == offsets.items || inside(item));
  }

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    uint64_t row = starts[place.item];  // unsigned, since bad strides may overflow
    int64_t rest = position, rows = 0;
    for (int64_t d = dims - 1; d >= 0; --d) {
      const int64_t count = size(place.item, d);
      if (count == 0) return filler();
      if (d == dims - 1) rows = count - rest % count;
      row += static_cast<uint64_t>(rest % count) * strides[place.item * dims + d];
      rest /= count;
    }
    const int64_t first = row, step = clamp(strides[place.item * dims + dims - 1], -values.count, values.count);
    if (!within(first, values.count)) return filler(1);
    const int64_t room = step == 0 ? rows : (step > 0 ? values.count - 1 - first : -first) / step + 1;
    return {values.from(first).source, lesser(rows, room), values.row_stride * step, values.element_stride};
  }
};

// A group is a run along the last dim of a block.
struct PadBlocksPlan : Blocks {
  Rows values;
  int64_t lines;
  int64_t runs;  // of the whole output

  RAGGED_INLINE Even groups() const { return {runs, extents[dims - 1]}; }

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    const int64_t item = place.item / (runs / offsets.items), width = size(item, dims - 1);
    if (position >= width) return filler();
    int64_t rest = place.item, row = position, step = width;
    for (int64_t d = dims - 2; d >= 0; step *= size(item, d), rest /= extents[d--]) {
      if (rest % extents[d] >= size(item, d)) return filler();
      row += rest % extents[d] * step;
    }
    return values.from(offsets[item] + row, rest - item * lines).first(width - position);
  }
};

// The padded form may have any strides, so it can be a broadcast operand.
struct UnpadBlocksPlan : Blocks {
  const char* data;
  int64_t item_stride;
  int64_t line_stride;
  int64_t element_stride;
  int64_t strides[kMaxBlockDims];

  RAGGED_INLINE Uneven groups() const { return {offsets}; }

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    int64_t at = place.item * item_stride + place.outer * line_stride, rest = position, rows = 0;
    for (int64_t d = dims - 1; d >= 0; --d) {
      const int64_t count = size(place.item, d);
      if (count == 0) return filler();
      if (d == dims - 1) rows = count - rest % count;
      at += rest % count * strides[d];
      rest /= count;
    }
    return {data + at, rows, strides[dims - 1], element_stride};
  }
};

}  // namespace ragged
