// The plan of constant_pad_nd.
#pragma once

#include "plans/run.h"

namespace ragged {

// One dim of the output: `before` fillers, `kept` entries of the input, then fillers up to `size`.
struct Border {
  int64_t size;
  int64_t before;
  int64_t kept;
  int64_t stride;  // of the input, in bytes
};

// The output has the dims (*outer, lines, columns, *row).
struct BorderPlan : Trusted {
  const char* data;
  int64_t element_stride;
  Border columns;
  Border lines;
  int64_t outer_dims;
  Border outer[kMaxDims];  // innermost first

  RAGGED_INLINE Even groups() const { return {lines.size, columns.size}; }

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    const int64_t line = place.item - lines.before, column = position - columns.before;
    if (column >= columns.kept || !within(line, lines.kept)) return filler();
    if (column < 0) return filler(-column);
    int64_t offset = line * lines.stride + column * columns.stride;
    int64_t rest = place.outer;
    for (int64_t d = 0; d < outer_dims; ++d) {
      const int64_t carry = d + 1 < outer_dims ? rest / outer[d].size : 0;
      const int64_t index = rest - carry * outer[d].size - outer[d].before;
      if (!within(index, outer[d].kept)) return filler();
      offset += index * outer[d].stride;
      rest = carry;
    }
    return {data + offset, columns.kept - column, columns.stride, element_stride};
  }

  int64_t line_rows() const { return columns.size; }
  int64_t lines_alike(const Place& place) const {
    const int64_t line = place.item - lines.before;
    return line < 0 ? -line : line < lines.kept ? lines.kept - line : lines.size - place.item;
  }
  int64_t line_stride(const Place&) const { return lines.stride; }
};

}  // namespace ragged
