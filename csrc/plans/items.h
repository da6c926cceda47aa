// The two forms in which plans read a batch of items.
#pragma once

#include "plans/run.h"

namespace ragged {

// Items that lie end to end in one tensor.
struct JoinedItems {
  Rows values;
  Offsets starts;

  RAGGED_INLINE Offsets offsets() const { return starts; }
  // The run may go on past the end of the item.
  RAGGED_INLINE Run from(int64_t item, int64_t position) const { return values.from(starts[item] + position); }
  RAGGED_INLINE int64_t checks() const { return starts.items + 1; }
  RAGGED_INLINE bool valid(int64_t i) const { return starts.valid(i); }
};

// Items that are tensors of their own. A short list travels inside the plan, which spares a GPU the upload of a table.
struct ListedItems : Trusted {
  static constexpr int64_t kFew = 32;

  int64_t items;
  int64_t total;
  const Rows* many;  // null for a short list
  const int64_t* many_starts;
  Rows few[kFew];
  int64_t few_starts[kFew + 1];

  RAGGED_INLINE Offsets offsets() const { return {{many ? many_starts : few_starts}, items, total}; }
  RAGGED_INLINE const Rows& rows(int64_t item) const { return (many ? many : few)[item]; }
  RAGGED_INLINE Run from(int64_t item, int64_t position, int64_t line = 0) const {
    return rows(item).from(position, line);
  }
};

// Tensors side by side along one dim.
struct JoinPlan : Trusted {
  ListedItems items;

  RAGGED_INLINE Uneven groups() const { return {items.offsets()}; }
  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    return items.from(place.item, position, place.outer);
  }
  int64_t line_rows() const { return items.total; }
  int64_t lines_alike(const Place&) const { return kRest; }
  int64_t line_stride(const Place& place) const { return items.rows(place.item).line_stride; }
};

}  // namespace ragged
