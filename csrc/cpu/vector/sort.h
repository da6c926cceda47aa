// A stable sort of each column of each item. Elements become integer keys, so that only their width matters.
#pragma once

#include "cpu/vector/common.h"

namespace ragged::cpu::CPU_CAPABILITY {

// Maps the bits of an element to a key of the same order: nans come last, and the two zeros are equal.
template <class Bits, class Key>
struct KeyOrder {
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);

  KeyOrder(c10::ScalarType dtype, bool descending) : flip(descending ? -1 : 0), is_signed(c10::isSignedType(dtype)) {
    const int mantissa = dtype == c10::kHalf ? 10 : dtype == c10::kBFloat16 ? 7 : dtype == c10::kFloat ? 23 : 52;
    if (c10::isFloatingType(dtype)) infinity = static_cast<Key>(uint64_t{kSign - 1} >> mantissa << mantissa);
  }

  C10_ALWAYS_INLINE Key operator()(Bits bits) const {
    if (!infinity) return static_cast<std::make_signed_t<Bits>>(is_signed ? bits : bits ^ kSign) ^ flip;
    const Key magnitude = bits & (kSign - 1), negative = -static_cast<Key>(bits >> (8 * sizeof(Bits) - 1));
    const Key number = (magnitude ^ negative) - negative, nan = -static_cast<Key>(magnitude > infinity);
    return ((number & ~nan) | ((infinity + 1) & nan)) ^ flip;
  }

  Key flip;
  bool is_signed;
  Key infinity = 0;
};

template <class Key>
class Sorter {
 public:
  // Writes the rows of the `k` smallest of `keys`, in order. `keys` may be read up to kPadding past its end.
  void operator()(const Key* keys, int64_t count, int64_t k, int64_t* order) {
    if (count <= kMaxCounted && k * 8 > count) return count_ranks(keys, count, k, order);
    if (k * 8 <= count && k <= kMaxInserted) return insert_smallest(keys, count, k, order);
    sort_by_radix(keys, count, k, order);
  }

  static constexpr int64_t kPadding = 8;

 private:
  static constexpr int64_t kMaxCounted = 512 / sizeof(Key), kMaxInserted = 64;

  // Quadratic, but all vector compares and no branches.
  static void count_ranks(const Key* keys, int64_t count, int64_t k, int64_t* order) {
    for (int64_t first = 0; first < count; first += kPadding) {
      Key ranks[kPadding] = {};
      const Key* own = keys + first;
      const int64_t last = lesser(first + kPadding, count);
      const auto tally = [&](int64_t begin, int64_t end, const auto& precedes) {
        for (int64_t j = begin; j < end; ++j) {
#pragma omp simd
          for (int i = 0; i < kPadding; ++i) ranks[i] += precedes(keys[j], own[i], static_cast<int>(j - first) < i);
        }
      };
      tally(0, first, [](Key other, Key key, bool) { return other <= key; });
      tally(first, last, [](Key other, Key key, bool earlier) { return (other < key) | (earlier & (other == key)); });
      tally(last, count, [](Key other, Key key, bool) { return other < key; });
      for (int64_t i = first; i < last; ++i) {
        if (ranks[i - first] < k) order[ranks[i - first]] = i;
      }
    }
  }

  static void insert_smallest(const Key* keys, int64_t count, int64_t k, int64_t* order) {
    Key best[kMaxInserted];
    for (int64_t row = 0; row < count && k > 0; ++row) {
      if (row >= k && keys[row] >= best[k - 1]) continue;
      int64_t at = lesser(row, k - 1);
      for (; at > 0 && best[at - 1] > keys[row]; --at) {
        best[at] = best[at - 1];
        order[at] = order[at - 1];
      }
      best[at] = keys[row];
      order[at] = row;
    }
  }

  void sort_by_radix(const Key* keys, int64_t count, int64_t k, int64_t* order) {
    const auto digit = [](Key key, size_t place) {
      return ((key >> 8 * place) & 255) ^ (place + 1 == sizeof(Key) ? 128 : 0);
    };
    entries_.resize(std::max<size_t>(entries_.size(), 2 * count));
    Entry *from = entries_.data(), *to = from + count;
    int64_t counts[sizeof(Key)][256] = {};
    for (int64_t row = 0; row < count; ++row) {
      from[row] = {keys[row], row};
      for (size_t place = 0; place < sizeof(Key); ++place) ++counts[place][digit(keys[row], place)];
    }
    for (size_t place = 0; place < sizeof(Key); ++place) {
      int64_t* next = counts[place];
      if (next[digit(keys[0], place)] == count) continue;
      std::exclusive_scan(next, next + 256, next, int64_t{0});
      for (int64_t i = 0; i < count; ++i) to[next[digit(from[i].key, place)]++] = from[i];
      std::swap(from, to);
    }
    for (int64_t i = 0; i < k; ++i) order[i] = from[i].row;
  }

  struct Entry {
    Key key;
    int64_t row;
  };
  std::vector<Entry> entries_;
};

template <class Bits>
using KeyOf = std::conditional_t<sizeof(Bits) == 8, int64_t, int32_t>;

constexpr int64_t kMaxFewRows = 16;

// The first k rows for a small k and wide rows: all columns insert each row at once, without a branch.
template <class Bits>
void keep_few_rows(const Batch& batch, bool descending, int64_t k, Bits* out, int64_t* indices) {
  using Key = KeyOf<Bits>;
  constexpr int64_t kColumns = 128;
  const int64_t width = batch.width;
  for_each_block(batch.offsets, width, {kColumns, 2 + k, false}, [&](const Block block) {
    const KeyOrder<Bits, Key> key_of(batch.dtype, descending);
    Key keys[kColumns], best[kMaxFewRows][kColumns], best_rows[kMaxFewRows][kColumns];
    for (int64_t item = block.first; item < block.last; ++item) {
      const Bits* values = static_cast<const Bits*>(batch.values) + batch.offsets[item] * width + block.column;
      for (Key row = 0, rows = batch.offsets.length(item); row < rows; ++row) {
        for (int64_t i = 0; i < block.columns; ++i) keys[i] = key_of(values[row * width + i]);
        for (int64_t place = lesser(row, k - 1); place >= 0; --place) {
          const int64_t above = greater(place - 1, 0);
          const Key vacant = -(place == row), inner = -(place > 0);
#pragma omp simd
          for (int64_t i = 0; i < block.columns; ++i) {
            const Key key = keys[i], own = best[place][i], own_row = best_rows[place][i];
            const Key upper = best[above][i], upper_row = best_rows[above][i];
            const Key shifts = inner & -(key < upper), enters = vacant | -(key < own);
            best[place][i] = shifts ? upper : enters ? key : own;
            best_rows[place][i] = shifts ? upper_row : enters ? row : own_row;
          }
        }
      }
      for (int64_t place = 0, at = item * k * width + block.column; place < k; ++place, at += width) {
        for (int64_t i = 0; i < block.columns; ++i) {
          indices[at + i] = best_rows[place][i];
          if (out) out[at + i] = values[best_rows[place][i] * width + i];
        }
      }
    }
  });
}

template <class Bits>
void sort_typed(const Batch& batch, bool descending, int64_t k, Bits* out, int64_t* indices) {
  using Key = KeyOf<Bits>;
  if (k > 0 && k <= kMaxFewRows && batch.width >= 8 && batch.offsets.total < INT32_MAX) {
    return keep_few_rows(batch, descending, k, out, indices);
  }
  const int64_t width = batch.width;
  for_each_block(batch.offsets, width, {16, 64, false}, [&](const Block block) {
    const KeyOrder<Bits, Key> key_of(batch.dtype, descending);
    Sorter<Key> sorter;
    std::vector<Key> keys;
    std::vector<int64_t> orders;
    for (int64_t item = block.first; item < block.last; ++item) {
      const int64_t first = batch.offsets[item], rows = batch.offsets.length(item), kept = k < 0 ? rows : k;
      const Bits* values = static_cast<const Bits*>(batch.values) + first * width + block.column;
      keys.resize(std::max<size_t>(keys.size(), rows * block.columns + Sorter<Key>::kPadding));
      orders.resize(std::max<size_t>(orders.size(), kept * block.columns));
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < block.columns; ++i) keys[i * rows + row] = key_of(values[row * width + i]);
      }
      for (int64_t i = 0; i < block.columns && kept > 0; ++i) sorter(&keys[i * rows], rows, kept, &orders[i * kept]);
      for (int64_t row = 0; row < kept; ++row) {
        const int64_t at = ((k < 0 ? first : item * k) + row) * width + block.column;
        for (int64_t i = 0; i < block.columns; ++i) {
          const int64_t source = orders[i * kept + row];
          indices[at + i] = source;
          if (out) out[at + i] = values[source * width + i];
        }
      }
    }
  });
}

inline void sort(const Batch& batch, bool descending, int64_t k, void* out, int64_t* indices) {
  switch (c10::elementSize(batch.dtype)) {
    case 1:
      return sort_typed(batch, descending, k, static_cast<uint8_t*>(out), indices);
    case 2:
      return sort_typed(batch, descending, k, static_cast<uint16_t*>(out), indices);
    case 4:
      return sort_typed(batch, descending, k, static_cast<uint32_t*>(out), indices);
    default:
      return sort_typed(batch, descending, k, static_cast<uint64_t*>(out), indices);
  }
}

}  // namespace ragged::cpu::CPU_CAPABILITY
