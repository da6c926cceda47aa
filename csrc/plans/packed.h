// Plans to and from the packed form: time step after time step, each with a row of every item that is long enough,
// longest item first. An item's rank is its position within a step. For a sorted batch, the packed form is the ragged
// form of the steps, so the plans of padded.h serve.
#pragma once

#include "plans/padded.h"

namespace ragged {

// What a plan gives, with the rows of each group taken in `order`.
template <class Plan>
struct ReorderedPlan : Trusted {
  Plan plan;
  Indices order;

  RAGGED_INLINE auto groups() const { return plan.groups(); }
  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    return plan.run(place, order[position]).first(1);
  }
};

// Packs items that lie end to end.
struct PackItemsPlan {
  JoinedItems items;
  Offsets steps;
  Indices order;  // null for a sorted batch

  RAGGED_INLINE Uneven groups() const { return {steps}; }
  RAGGED_INLINE Run run(const Place& step, int64_t rank) const {
    return items.from(order.data ? clamp(order[rank], 0, items.starts.items - 1) : rank, step.item).first(1);
  }
  RAGGED_INLINE int64_t checks() const { return items.checks(); }
  RAGGED_INLINE bool valid(int64_t i) const { return items.valid(i); }
};

// Unpacks item after item: padded with Even groups, ragged with Uneven ones.
template <class Groups>
struct UnpackItemsPlan : Trusted {
  JoinedItems steps;
  Indices ranks;  // null for a sorted batch
  Groups items;

  RAGGED_INLINE Groups groups() const { return items; }
  RAGGED_INLINE Run run(const Place& place, int64_t step) const {
    const int64_t rank = ranks.data ? ranks[place.item] : place.item;
    if (step >= steps.starts.items || !within(rank, steps.starts.length(step))) return filler();
    return steps.from(step, rank).first(1);
  }
};

}  // namespace ragged
