// The vocabulary of the copy engine.
//
// An output is a contiguous sequence of equal rows, divided into groups: items, time steps or lines. A plan has
//   groups()              the division: Even or Uneven
//   run(place, position)  where the rows from `position` in that group on come from
//   checks(), valid(i)    conditions on its index arrays, which the GPU driver asserts as it copies
// If its output is lines that are made alike, it may let the CPU driver copy many short ones at a time:
//   line_rows()           the rows of a line
//   lines_alike(place)    how many lines, from this one on, have the same runs
//   line_stride(place)    how far this group's source moves from line to line
#pragma once

#include "core/portable.h"

namespace ragged {

// As a number of rows: up to the end of the group.
constexpr int64_t kRest = INT64_MAX;

// Rows that are copied from one place, or hold the fill value if there is no source. Strides are in bytes.
struct Run {
  const char* source;
  int64_t rows;
  int64_t row_stride;
  int64_t element_stride;

  RAGGED_INLINE Run first(int64_t limit) const { return {source, lesser(rows, limit), row_stride, element_stride}; }
};

RAGGED_INLINE Run filler(int64_t rows = kRest) {
  return {nullptr, rows, 0, 0};
}

// The rows of a tensor of shape (lines, count, *row). All reads go through here, and none leaves the tensor.
struct Rows {
  const char* data;
  int64_t count;
  int64_t row_stride;
  int64_t element_stride;
  int64_t line_stride;

  // `line` must exist.
  RAGGED_INLINE Run from(int64_t row, int64_t line = 0) const {
    if (!within(row, count)) return filler();
    return {data + line * line_stride + row * row_stride, count - row, row_stride, element_stride};
  }
};

// A group, and the output rows [begin, end) that it covers. `outer` counts the times that the items have repeated.
struct Place {
  int64_t outer;
  int64_t item;
  int64_t begin;
  int64_t end;
};

// `items` groups of `width` rows each.
struct Even {
  int64_t items;
  int64_t width;

  RAGGED_INLINE Place find(int64_t row) const {
    const int64_t group = row / width;
    const int64_t outer = group < items ? 0 : group / items;
    return {outer, group - outer * items, group * width, group * width + width};
  }

  RAGGED_INLINE Place next(const Place& place) const {
    const bool wraps = place.item + 1 == items;
    return {place.outer + wraps, wraps ? 0 : place.item + 1, place.end, place.end + width};
  }
};

// Groups that offsets delimit.
struct Uneven {
  Offsets offsets;

  // The place holds `row` even if the offsets are bad.
  RAGGED_INLINE Place find(int64_t row) const {
    const int64_t outer = row < offsets.total ? 0 : row / offsets.total;
    const int64_t base = outer * offsets.total;
    const int64_t item = offsets.find(row - base);
    return {outer, item, lesser(base + offsets[item], row), greater(base + offsets[item + 1], row + 1)};
  }

  // For checked offsets only.
  RAGGED_INLINE Place next(const Place& place) const {
    const bool wraps = place.item + 1 == offsets.items;
    const int64_t item = wraps ? 0 : place.item + 1;
    const int64_t outer = place.outer + wraps;
    return {outer, item, place.end, outer * offsets.total + offsets.starts[item + 1]};
  }
};

// The base of a plan whose index arrays the host has made or checked.
struct Trusted {
  RAGGED_INLINE int64_t checks() const { return 0; }
  RAGGED_INLINE bool valid(int64_t) const { return true; }
};

// What a driver fills. `data` is aligned to 16 bytes.
struct Output {
  char* data;
  int64_t rows;
  int64_t row_elements;
  int64_t element_bytes;
  alignas(16) char fill[16];  // the fill value, repeated
};

}  // namespace ragged
