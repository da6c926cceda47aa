// Plans to and from the padded form, (items, width, *row).
#pragma once

#include "plans/items.h"

namespace ragged {

struct Padding {
  int64_t width;
  bool left;
  bool truncate;

  // The filler rows ahead of an item.
  RAGGED_INLINE int64_t lead(int64_t length) const { return left ? greater(width - length, 0) : 0; }

  RAGGED_INLINE bool admits(const Offsets& offsets, int64_t i) const {
    return truncate || i == offsets.items || offsets.length(i) <= width;
  }
};

template <class Items>
struct ToPaddedPlan {
  Items items;
  Padding padding;
  int64_t lines;  // at least the number of items; further lines are all filler

  RAGGED_INLINE Even groups() const { return {lines, padding.width}; }

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    const Offsets offsets = items.offsets();
    if (place.item >= offsets.items) return filler();
    const int64_t length = offsets.length(place.item);
    const int64_t row = position - padding.lead(length);
    if (row < 0) return filler(-row);
    return row < length ? items.from(place.item, row).first(length - row) : filler();
  }

  RAGGED_INLINE int64_t checks() const { return items.checks(); }
  RAGGED_INLINE bool valid(int64_t i) const { return items.valid(i) && padding.admits(items.offsets(), i); }
};

// Rows that truncation dropped come back as filler.
struct FromPaddedPlan {
  Rows padded;
  Offsets offsets;
  Padding padding;

  RAGGED_INLINE Uneven groups() const { return {offsets}; }
  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    return padded.from(padding.lead(place.end - place.begin) + position, place.item);
  }
  RAGGED_INLINE int64_t checks() const { return offsets.items + 1; }
  RAGGED_INLINE bool valid(int64_t i) const { return offsets.valid(i) && padding.admits(offsets, i); }
};

// What a plan with even groups gives, with its two leading dims swapped.
template <class Plan>
struct TransposedPlan : Trusted {
  Plan plan;

  RAGGED_INLINE Even groups() const { return {plan.groups().width, plan.groups().items}; }
  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    return plan.run({0, position, 0, 0}, place.item).first(1);
  }
};

}  // namespace ragged
