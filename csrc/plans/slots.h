// Plans to and from the padded form of buckets (ops/buckets.h). Each item has a slot there, which holds `lines` padded
// matrices of rows in turn. In a batch with one ragged dim, an item is a matrix with a single run of rows.
#pragma once

#include "plans/run.h"

namespace ragged {

// Groups that offsets delimit, each `factor` times as long. The host has made the offsets.
struct Scaled {
  Offsets offsets;
  int64_t factor;

  RAGGED_INLINE Place at(int64_t item) const {
    return {0, item, offsets.starts[item] * factor, offsets.starts[item + 1] * factor};
  }
  RAGGED_INLINE Place find(int64_t row) const { return at(offsets.find(factor == 1 ? row : row / factor)); }
  RAGGED_INLINE Place next(const Place& place) const { return at(place.item + 1); }
};

struct Slots {
  Offsets items;
  Offsets slots;  // in rows of one line
  int64_t lines;
  // For each slot, the length of its item's runs and that of its own. Null for one ragged dim.
  const int64_t* item_runs;
  const int64_t* slot_runs;

  RAGGED_INLINE int64_t checks() const { return items.items + 1; }
  RAGGED_INLINE bool valid(int64_t i) const { return items.valid(i); }
};

struct ToSlotsPlan : Slots {
  Rows values;
  const int64_t* order;  // the item in each slot

  RAGGED_INLINE Scaled groups() const { return {slots, lines}; }
  // The slots were made from the host's copy of the lengths.
  RAGGED_INLINE bool valid(int64_t i) const {
    return items.valid(i) && (i == items.items || items.length(order[i]) <= slots.length(i));
  }

  RAGGED_INLINE Run run(const Place& slot, int64_t position) const {
    const int64_t item = order[slot.item], size = slots.length(slot.item), length = items.length(item);
    const int64_t line = position < size ? 0 : position / size, place = position - line * size;
    const int64_t own_run = item_runs ? item_runs[slot.item] : length,
                  slot_run = item_runs ? slot_runs[slot.item] : size;
    const int64_t runs = item_runs ? place / slot_run : 0, column = place - runs * slot_run;
    if (column >= own_run || runs * own_run >= length) return filler(slot_run - column);
    return values.from(items[item] + runs * own_run + column, line).first(lesser(own_run, slot_run) - column);
  }
};

// Gives (lines, total, *row).
struct FromSlotsPlan : Slots {
  Rows padded;
  const int64_t* ranks;  // the slot of each item

  RAGGED_INLINE Uneven groups() const { return {items}; }

  RAGGED_INLINE Run run(const Place& place, int64_t position) const {
    const int64_t slot = ranks[place.item], first = slots[slot] * lines + place.outer * slots.length(slot);
    if (!item_runs) return padded.from(first + position);
    const int64_t own_run = greater(item_runs[slot], 1), runs = position / own_run, column = position - runs * own_run;
    return padded.from(first + runs * slot_runs[slot] + column).first(own_run - column);
  }
};

// Gives (total, lines, *row), for one ragged dim. A group is one row of the batch.
struct FromSlotsByRowPlan : Slots {
  Rows padded;
  const int64_t* ranks;

  RAGGED_INLINE Even groups() const { return {items.total, lines}; }

  RAGGED_INLINE Run run(const Place& row, int64_t line) const {
    const int64_t item = items.find(row.item), slot = ranks[item], size = slots.length(slot);
    const int64_t position = row.item - items[item];
    if (!within(position, size)) return filler();
    const Run run = padded.from(slots[slot] * lines + line * size + position);
    return {run.source, lines - line, run.row_stride * size, run.element_stride};
  }
};

}  // namespace ragged
