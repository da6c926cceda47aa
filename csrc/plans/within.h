// Plans that rearrange the rows of each item.
#pragma once

#include "core/item_kernels.h"
#include "plans/items.h"

namespace ragged {

// The base of a plan that makes one ragged batch from another.
struct BetweenBatches {
  JoinedItems items;
  Offsets out;

  RAGGED_INLINE Uneven groups() const { return {out}; }
  RAGGED_INLINE int64_t checks() const { return greater(items.starts.items, out.items) + 1; }
  RAGGED_INLINE bool valid(int64_t i) const {
    return (i > items.starts.items || items.starts.valid(i)) && (i > out.items || out.valid(i));
  }
};

// Row p of an output item is row first + p * step of its input item, or filler if there is no such row. With `inverse`,
// row p of the input goes to that row of the output. An input of one item serves every output item.
struct StridePlan : BetweenBatches {
  Indices firsts;  // null if `first` holds for all
  int64_t first;
  int64_t step;
  bool inverse;

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    constexpr int64_t kFar = int64_t{1} << 61;  // beyond any item, and safe to add to
    const int64_t item = lesser(place.item, items.starts.items - 1), length = items.starts.length(item);
    const int64_t start = clamp(firsts.data ? firsts[place.item] : first, -kFar, kFar);
    if (inverse && step != 1 && step != -1) {
      const int64_t row = (position - start) / step;
      return row * step == position - start && within(row, length) ? items.from(item, row).first(1) : filler(1);
    }
    constexpr int64_t kSmall = int64_t{1} << 30;  // below it, the product cannot overflow, which spares a division
    const bool is_large = position > kSmall || step > kSmall || step < -kSmall;
    if (!inverse && is_large && position > 0 && (step > 2 * kFar / position || step < -2 * kFar / position))
      return filler(1);
    const int64_t row = inverse ? (position - start) * step : start + position * step;
    if (!within(row, length)) return filler(step != 1 ? 1 : row < 0 ? -row : kRest);
    Run run = items.from(item, row);
    run.rows = step == 1 ? length - row : step == -1 ? row + 1 : (step > 0 ? length - 1 - row : -row) / step + 1;
    run.row_stride *= run.rows > 1 ? step : 1;
    return run;
  }
};

// Flips each item, or rolls it by `shift`.
struct TurnPlan : BetweenBatches {
  bool flip;
  int64_t shift;

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    const int64_t length = place.end - place.begin;
    if (flip) {
      const int64_t row = place.end - 1 - position;
      const Run run = items.values.from(row);
      return {run.source, lesser(length - position, row + 1), -run.row_stride, run.element_stride};
    }
    int64_t row = position - (shift > -length && shift < length ? shift : shift % length);
    row += row < 0 ? length : row >= length ? -length : 0;
    return items.values.from(place.begin + row).first(length - row);
  }
};

// One index for each output row.
struct GatherRowsPlan {
  JoinedItems items;
  Lookup lookup;

  RAGGED_INLINE Uneven groups() const { return {lookup.offsets}; }
  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    const int64_t length = items.starts.length(place.item), row = lookup.row(place.begin + position, length);
    return within(row, length) ? items.from(place.item, row).first(1) : filler(1);
  }
  RAGGED_INLINE int64_t checks() const { return lookup.bounds == Bounds::kSkip ? 0 : lookup.offsets.total; }
  RAGGED_INLINE bool valid(int64_t i) const {
    const int64_t length = items.starts.length(lookup.offsets.find(i));
    return within(lookup.row(i, length), length);
  }
};

// Repeats row i for all rows of item i.
struct SpreadPlan {
  Rows rows;
  Offsets out;

  RAGGED_INLINE Uneven groups() const { return {out}; }
  RAGGED_INLINE Run run(const Place& place, int64_t) const {
    return {rows.from(place.item).source, kRest, 0, rows.element_stride};
  }
  RAGGED_INLINE int64_t checks() const { return out.items + 1; }
  RAGGED_INLINE bool valid(int64_t i) const { return out.valid(i); }
};

// Joins batches item by item. Group g is an item of batch g % batches, and starts at row starts[g] there.
struct InterleavePlan : Trusted {
  ListedItems batches;
  Indices starts;
  Offsets out;

  RAGGED_INLINE Uneven groups() const { return {out}; }
  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    return batches.from(place.item % batches.items, clamp(starts[place.item], 0, batches.total) + position);
  }
};

}  // namespace ragged
