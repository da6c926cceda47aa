// One item of a batch, as vectors. A kernel is a few passes over it, `reduce` or `write`, and knows nothing of widths,
// threads or tails.
#pragma once

#include "cpu/vector/lanes.h"

namespace ragged::cpu::CPU_CAPABILITY {

constexpr int64_t kMaxRowBytes = 8 << 10;

enum class Width {
  kThin,    // One element. A vector holds consecutive rows, and a per-item result fills all lanes of strip 0.
  kNarrow,  // At most one vector, which runs over into the next rows. Those lanes are ignored.
  kWide,    // A row is cut into strips of one vector, the last of which may overlap the one before.
};

// Where a pass is. Maps take one of these and give a vector.
struct Spot {
  int64_t at;  // the element
  int64_t strip;
  int64_t row;         // within the item
  bool whole = false;  // whether a whole vector is known to fit; as a constant, it takes a check out of inner loops
};

// A vector for each strip. It is a union so that nothing clears it.
template <class V, bool kWide = true>
union StripsOf {
  StripsOf() {}
  V& operator[](int64_t k) { return each[kWide ? k : 0]; }
  V each[kWide ? kMaxRowBytes / sizeof(V) : 1];
};

// Reduces the rows [begin, end) pairwise, in pieces of `unit`. The tree is the same for any power-of-two multiple of
// the unit, so the result does not depend on how threads share the rows.
template <class Op, class V>
void reduce_pairwise(int64_t begin, int64_t end, int64_t unit, int64_t strips, V* out,
                     c10::function_ref<void(int64_t, int64_t, V*)> piece) {
  if (end - begin <= unit) return piece(begin, end, out);
  int64_t half = unit;
  while (2 * half < end - begin) half *= 2;
  StripsOf<V> right;
  reduce_pairwise<Op>(begin, begin + half, unit, strips, out, piece);
  reduce_pairwise<Op>(begin + half, end, unit, strips, right.each, piece);
  for (int64_t k = 0; k < strips; ++k) out[k] = Op::combine(out[k], right[k]);
}

template <class Op, class V>
C10_NOINLINE void reduce_long(int64_t rows, int64_t unit, int64_t strips, bool shared, V* out,
                              c10::function_ref<void(int64_t, int64_t, V*)> leaf) {
  if (!shared) return reduce_pairwise<Op>(0, rows, unit, strips, out, leaf);
  int64_t chunk = unit;
  while (divide_up(rows, chunk) > 16 * thread_count()) chunk *= 2;
  // Of scalars: std::vector, compiled for the baseline, would not align a vector.
  std::vector<typename V::value_type> partial(divide_up(rows, chunk) * strips * V::size());
  in_parallel(divide_up(rows, chunk), 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      StripsOf<V> sums;
      reduce_pairwise<Op>(i * chunk, lesser(i * chunk + chunk, rows), unit, strips, sums.each, leaf);
      for (int64_t k = 0; k < strips; ++k) sums[k].store(&partial[(i * strips + k) * V::size()]);
    }
  });
  reduce_pairwise<Op, V>(0, rows, chunk, strips, out, [&](int64_t begin, int64_t, V* to) {
    for (int64_t k = 0; k < strips; ++k) to[k] = V::loadu(&partial[(begin / chunk * strips + k) * V::size()]);
  });
}

template <class A, Width kWidth>
struct Item {
  using Scalar = A;
  using V = Vectorized<A>;
  static constexpr int64_t kLanes = V::size();
  static constexpr bool kThin = kWidth == Width::kThin, kWide = kWidth == Width::kWide;
  static constexpr int64_t kFewRows = 3;

  using Strips = StripsOf<V, kWide>;

  Block block;
  int64_t width;
  int64_t items;
  int64_t elements;   // of the whole batch
  int64_t block_end;  // the element at which another thread's output starts
  int64_t number;
  int64_t first;  // element
  int64_t rows;

  int64_t strips() const { return kWide ? (block.columns + kLanes - 1) / kLanes : 1; }
  int64_t column(int64_t strip) const {
    return kWide ? block.column + lesser(strip * kLanes, block.columns - kLanes) : 0;
  }
  int64_t useful_lanes() const { return kThin ? 1 : kWide ? kLanes : width; }
  // Rows that are reduced in order. Wide ones are each a stream to the prefetcher, which follows only so many.
  int64_t leaf_rows() const { return kThin ? 64 * kLanes : kWide && width * sizeof(A) > 256 ? 16 : 64; }

  template <class T>
  C10_ALWAYS_INLINE V load(const T* data, const Spot& spot) const {
    return kWide || spot.whole ? load_as<A>(data + spot.at) : load_before(data, spot.at, elements);
  }

  C10_ALWAYS_INLINE V row_numbers(const Spot& spot) const {
    return kThin ? V(static_cast<A>(spot.row)) + V::arange(0, 1) : V(static_cast<A>(spot.row));
  }

  // The same item, cut down to some of its rows.
  Item part(int64_t begin, int64_t count) const {
    Item result = *this;
    result.first += begin * width;
    result.rows = count;
    return result;
  }

  // out[strip] = Op over the rows of map(spot).
  template <class Op, class Map>
  C10_ALWAYS_INLINE void reduce(Strips& out, const Map& map) const {
    if (kThin && rows <= kLanes) {
      out[0] = masked<Op>(map({first, 0, 0}), rows);
    } else if (few_rows_before(elements)) {
      const V count(static_cast<A>(rows)), identity(Op::template kIdentity<A>);
      V sum = identity;
      for (int row = 0; row < kFewRows; ++row) {
        const V lanes = map({first + row * width, 0, row, true});
        sum = Op::combine(sum, where(V(static_cast<A>(row)) < count, lanes, identity));
      }
      out[0] = sum;
    } else if (kWidth == Width::kNarrow && rows <= leaf_rows()) {
      reduce_strips<Op, 1>(0, rows, 0, out.each, map);
    } else if (rows <= leaf_rows()) {
      leaf<Op>(0, rows, out.each, map);
    } else {
      reduce_long<Op, V>(rows, leaf_rows(), strips(), block.shared, out.each,
                         [&](int64_t begin, int64_t end, V* to) { leaf<Op>(begin, end, to, map); });
    }
    if constexpr (kThin) out[0] = across_lanes<Op>(out[0]);
  }

  // out = map(spot), for all rows.
  template <class T, class Map>
  C10_ALWAYS_INLINE void write(T* out, const Map& map) const {
    if (kThin && rows <= kLanes && first + kLanes <= block_end) return store_as(out + first, map({first, 0, 0, true}));
    if (few_rows_before(block_end)) {
      for (int row = 0; row < kFewRows; ++row)
        store_as(out + first + row * width, map({first + row * width, 0, row, true}));
      return;
    }
    if (!block.shared) return write_rows(out, 0, rows, block_end, map);
    in_parallel(rows, 1, [&](int64_t begin, int64_t end) { write_rows(out, begin, end, first + end * width, map); });
  }

  // These two are for tensors with one row for each item.
  template <class T>
  C10_ALWAYS_INLINE V read_result(const T* data, int64_t strip) const {
    if constexpr (kThin) return V(static_cast<A>(data[number]));
    return load_before(data, number * width + column(strip), items * width);
  }

  template <class T>
  C10_ALWAYS_INLINE void write_result(T* data, int64_t strip, const V& lanes) const {
    store_before(data, number * width + column(strip), block.last * width, lanes);
  }

 private:
  // Such an item is passed over as if it had kFewRows, since the end of a loop this short is mispredicted.
  bool few_rows_before(int64_t end) const {
    return kWidth == Width::kNarrow && rows <= kFewRows && first + kFewRows * width + kLanes <= end;
  }

  template <class T>
  static C10_ALWAYS_INLINE V load_before(const T* data, int64_t at, int64_t end) {
    return kWide || C10_LIKELY(at + kLanes <= end) ? load_as<A>(data + at) : load_part<A>(data + at, end - at);
  }

  // Lanes that run over are written too if they land before `end`: the rows that follow overwrite them.
  template <class T>
  static C10_ALWAYS_INLINE void store_before(T* data, int64_t at, int64_t end, const V& lanes) {
    kWide || C10_LIKELY(at + kLanes <= end) ? store_as(data + at, lanes) : store_part(data + at, lanes, end - at);
  }

  template <class Op>
  static C10_ALWAYS_INLINE V masked(const V& lanes, int64_t count) {
    return where(V::arange(0, 1) < V(static_cast<A>(count)), lanes, V(Op::template kIdentity<A>));
  }

  // Reduces kCount strips, or kCount vectors of a thin item's rows, side by side.
  template <class Op, int kCount, class Map>
  C10_ALWAYS_INLINE void reduce_strips(int64_t begin, int64_t end, int64_t strip, V* out, const Map& map) const {
    V sums[kCount];
    int64_t columns[kCount];
    for (int i = 0; i < kCount; ++i) {
      sums[i] = V(Op::template kIdentity<A>);
      columns[i] = kWide && i == kCount - 1 ? column(strip + i) : column(strip) + i * kLanes;
    }
    for (int64_t row = begin; row < end; row += kThin ? kCount * kLanes : 1) {
      const int64_t at = first + row * (kThin ? 1 : width);
      for (int i = 0; i < kCount; ++i) {
        sums[i] = Op::combine(
            sums[i], map({at + columns[i], kThin ? 0 : strip + i, kThin ? row + columns[i] : row, kCount > 1}));
      }
    }
    for (int i = 0; i < kCount; ++i) out[i] = sums[i];
  }

  template <class Op, class Map>
  C10_NOINLINE RAGGED_FLATTEN void leaf(int64_t begin, int64_t end, V* out, const Map map) const {
    const Item self = *this;  // a copy, which the stores cannot change
    if constexpr (kThin) {
      const int64_t whole = end - (end - begin) % (4 * kLanes);
      V sums[4];
      self.reduce_strips<Op, 4>(begin, whole, 0, sums, map);
      V sum = Op::combine(Op::combine(sums[0], sums[1]), Op::combine(sums[2], sums[3]));
      for (int64_t row = whole; row < end; row += kLanes)
        sum = Op::combine(sum, masked<Op>(map({first + row, 0, row}), end - row));
      *out = sum;
    } else if constexpr (kWide) {
      constexpr int kGroup = 256 / sizeof(V);
      for (int64_t strip = 0, left; (left = self.strips() - strip) > 0;) {
        if (left >= kGroup) {
          self.reduce_strips<Op, kGroup>(begin, end, strip, out + strip, map);
          strip += kGroup;
        } else if (left == 3 || left > 4) {
          self.reduce_strips<Op, 3>(begin, end, strip, out + strip, map);
          strip += 3;
        } else {
          strip -= left == 1;  // a last strip on its own takes the one before along again
          self.reduce_strips<Op, 2>(begin, end, strip, out + strip, map);
          strip += 2;
        }
      }
    } else {
      self.reduce_strips<Op, 1>(begin, end, 0, out, map);
    }
  }

  template <class T, class Map>
  C10_NOINLINE RAGGED_FLATTEN void write_rows(T* out, int64_t begin, int64_t end, int64_t limit, const Map map) const {
    const Item self = *this;
    for (int64_t row = begin; row < end; row += kThin ? kLanes : 1) {
      const int64_t start = self.first + row * self.width;
      const int64_t whole = kWide ? self.block.columns / kLanes : 0;
      for (int64_t strip = 0, at = start + self.block.column; strip < whole; ++strip, at += kLanes) {
        store_as(out + at, map({at, strip, row, true}));
      }
      if (whole == self.strips()) continue;
      const int64_t at = start + self.column(whole);
      store_before(out, at, limit, map({at, whole, row}));
    }
  }
};

// Calls `kernel(item)` for each item, on all threads. `cost` is that of one element, in additions.
template <class A, class Kernel>
void for_each_item(const Batch& batch, int64_t cost, const Kernel& kernel) {
  const Offsets offsets = batch.offsets;
  const auto run = [&](const Block& block, auto kind) {
    const int64_t width = kind == Width::kThin ? 1 : batch.width;
    Item<A, decltype(kind)::value> item{
        block, width, offsets.items, offsets.total * width, offsets[block.last] * width, 0, 0, 0};
    for (int64_t number = block.first; number < block.last; ++number) {
      item.number = number;
      item.first = offsets.starts[number] * width;
      item.rows = offsets.starts[number + 1] - offsets.starts[number];
      kernel(item);
    }
  };
  for_each_block(offsets, batch.width, {kMaxRowBytes / sizeof(A), cost, true}, [&](const Block& block) {
    if (batch.width == 1) return run(block, std::integral_constant<Width, Width::kThin>{});
    if (batch.width <= Vectorized<A>::size()) return run(block, std::integral_constant<Width, Width::kNarrow>{});
    run(block, std::integral_constant<Width, Width::kWide>{});
  });
}

// Starts a kernel's body: names the item's vector type V, its scalar type A, and Strips.
#define RAGGED_ITEM_TYPES(item)                         \
  using ThisItem = std::decay_t<decltype(item)>;        \
  using A [[maybe_unused]] = typename ThisItem::Scalar; \
  using V [[maybe_unused]] = typename ThisItem::V;      \
  using Strips [[maybe_unused]] = typename ThisItem::Strips

// The passes that several kernels have in common, so that each is compiled once.
template <class Op, class I, class T>
C10_ALWAYS_INLINE void reduce_values(const I& item, const T* values, typename I::Strips& out) {
  // This is each kernel's first pass. Narrow rows are one stream, whose next items are worth asking for early.
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(values) + (item.width <= 256 ? 4096 : 512);
  item.template reduce<Op>(out, [&item, values, ahead](const Spot& spot) {
    if (spot.whole) prefetch(ahead + spot.at * sizeof(T));
    return item.load(values, spot);
  });
}

// The sum of exp(value - peak), or nan unless the peak is finite.
template <class I, class T>
C10_ALWAYS_INLINE void sum_of_exp(const I& item, const T* values, typename I::Strips& peak, typename I::Strips& sum) {
  item.template reduce<Sum>(
      sum, [&item, &peak, values](const Spot& spot) { return quick_exp(item.load(values, spot) - peak[spot.strip]); });
  for (int64_t k = 0; k < item.strips(); ++k) sum[k] += peak[k] - peak[k];
}

}  // namespace ragged::cpu::CPU_CAPABILITY
