// The few things that code for both the host and a GPU builds on.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

#define RAGGED_INLINE C10_HOST_DEVICE C10_ALWAYS_INLINE

namespace ragged {

// The most dims that a kernel indexes separately.
constexpr int kMaxDims = 25;

RAGGED_INLINE int64_t lesser(int64_t a, int64_t b) {
  return a < b ? a : b;
}

RAGGED_INLINE int64_t greater(int64_t a, int64_t b) {
  return a > b ? a : b;
}

RAGGED_INLINE int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return lesser(greater(value, low), high);
}

RAGGED_INLINE int64_t divide_up(int64_t count, int64_t unit) {
  return count / unit + (count % unit != 0);
}

// Whether 0 <= index < size, for a size that is not negative.
RAGGED_INLINE bool within(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// The last i below `count` with key(i) <= limit, or 0, for keys that do not decrease.
template <class Key>
RAGGED_INLINE int64_t last_at_most(int64_t count, int64_t limit, const Key& key) {
  int64_t i = 0;
  while (count > 1) {
    const int64_t half = count / 2;
    i += key(i + half) <= limit ? half : 0;
    count -= half;
  }
  return i;
}

// A contiguous array of int64 or int32.
struct Indices {
  const void* data = nullptr;
  bool narrow = false;

  RAGGED_INLINE int64_t operator[](int64_t i) const {
    return narrow ? static_cast<const int32_t*>(data)[i] : static_cast<const int64_t*>(data)[i];
  }
};

// Where each of `items` items starts among `total` rows. A GPU checks offsets while it already uses them, so reads
// are clamped: bad offsets cannot lead outside the rows.
struct Offsets {
  Indices starts;
  int64_t items;
  int64_t total;

  RAGGED_INLINE int64_t operator[](int64_t item) const { return clamp(starts[item], 0, total); }

  RAGGED_INLINE int64_t length(int64_t item) const { return greater((*this)[item + 1] - (*this)[item], 0); }

  // The item that holds `row`.
  RAGGED_INLINE int64_t find(int64_t row) const {
    return last_at_most(items, row, [this](int64_t item) { return starts[item]; });
  }

  // Whether entry `i`, of the items + 1, keeps the rules.
  RAGGED_INLINE bool valid(int64_t i) const {
    return (i > 0 || starts[0] == 0) && (i == items ? starts[i] == total : starts[i] <= starts[i + 1]);
  }
};

// How many rows an item may have.
struct Limits {
  int64_t shortest = 0;
  int64_t longest = INT64_MAX;
};

}  // namespace ragged
