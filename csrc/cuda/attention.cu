// The step between the matrix products of attention on buckets: masks, softmax and dropout, or their derivative. Up to
// a warp takes one row of scores, and reads it twice.
#include "cuda/states.h"

namespace ragged::RAGGED_GRID {
namespace attending {

// Beside the sum of the weights, that of each weight times its gradient.
template <class A>
struct RowState {
  SumOfExp<A> weights;
  A dot;

  RAGGED_DEVICE RowState operator+(const RowState& other) const {
    const A factor = weights.shrink(other.weights);
    return {weights + other.weights,
            other.weights.peak > weights.peak ? dot * factor + other.dot : other.dot * factor + dot};
  }
};

// One query in one head. Columns are counted from the first key of the scores.
template <class A>
struct Row {
  const Scores& s;
  int64_t first;       // of its scores
  int64_t begin, end;  // the columns that it sees
  int64_t item, head, query;
  Pairs::Line mask_line;
  uint64_t stream;

  RAGGED_DEVICE Row(const Scores& scores, int64_t number) : s(scores), first(number * s.columns) {
    const int64_t matrix = number / s.rows, slot = matrix / s.heads;
    item = s.items[slot], head = matrix - slot * s.heads, query = s.first_query + number - matrix * s.rows;
    begin = greater(query - s.left - s.first_key, 0);
    end = lesser(lesser(query + s.right + 1, s.keys.length(item)) - s.first_key, s.columns);
    if (query >= s.queries.length(item)) end = 0;
    mask_line = s.mask.line(item, head, query);
    stream = s.dropout.seed ? s.dropout.stream((s.queries[item] + query) * s.heads + head) : 0;
  }

  RAGGED_DEVICE A score(int64_t column) const {
    const A product = static_cast<const A*>(s.products)[first + column] * static_cast<A>(s.scale);
    if (!s.mask.data) return product;
    const int64_t at = s.mask.place(mask_line, s.first_key + column);
    if (s.mask.is_bool) return static_cast<const uint8_t*>(s.mask.data)[at] ? product : kLowest<A>;
    return product + static_cast<const A*>(s.mask.data)[at];
  }

  RAGGED_DEVICE A gain(int64_t column) const {
    if (!s.dropout.seed) return 1;
    const auto low = static_cast<uint32_t>(stream), high = static_cast<uint32_t>(stream >> 32);
    return s.dropout.keeps(low, high, static_cast<uint32_t>(s.first_key + column)) ? static_cast<A>(s.dropout.gain) : 0;
  }
};

template <class A, bool kBackward>
struct Weigh {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kAtOnce = 4;  // loads in flight
  struct Shared {};

  Scores s;
  int64_t rows;
  int lane_bits;

  struct Loaded {
    A scores[kAtOnce], grads[kAtOnce];
  };

  // A column that the query does not see has the score -inf.
  RAGGED_DEVICE Loaded read(const Row<A>& row, int64_t first) const {
    Loaded loaded;
    RAGGED_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t column = first + (i << lane_bits);
      const bool seen = column >= row.begin && column < row.end;
      loaded.scores[i] = seen ? row.score(column) : kLowest<A>;
      loaded.grads[i] = kBackward && seen ? static_cast<const A*>(s.grads)[row.first + column] : 0;
    }
    return loaded;
  }

  RAGGED_DEVICE void operator()(Shared&) const {
    const int64_t number = (block_index() * kThreads + thread_index()) >> lane_bits;
    const int lane = thread_index() & ((1 << lane_bits) - 1), step = kAtOnce << lane_bits;
    const Row<A> row(s, lesser(number, rows - 1));
    RowState<A> state{SumOfExp<A>::none(), 0};
    // A thread reads the same columns in both passes, since the second may overwrite them.
    for (int64_t first = (row.begin & -step) + lane; first < row.end && number < rows; first += step) {
      const Loaded loaded = read(row, first);
      RAGGED_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (loaded.scores[i] == kLowest<A>) continue;
        const A grad = kBackward ? loaded.grads[i] * row.gain(first + (i << lane_bits)) : 0;
        state = state + RowState<A>{SumOfExp<A>::of(loaded.scores[i]), grad};
      }
    }
    for (int bit = 0; bit < lane_bits; ++bit) state = state + shuffle(state, thread_index() ^ (1 << bit));
    if (number >= rows) return;

    // A query that sees no key gets zeros. One with an infinite score gets nans.
    const A peak = state.weights.peak;
    const A norm = state.weights.sum == 0 ? 0 : 1 / state.weights.sum + (peak - peak);
    for (int64_t first = lane; first < s.columns; first += step) {
      const Loaded loaded = read(row, first);
      RAGGED_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t column = first + (i << lane_bits), place = row.first + column;
        if (column >= s.columns) break;
        const bool counts = loaded.scores[i] != kLowest<A>;
        const A weight = counts ? std::exp(loaded.scores[i] - peak) * norm : 0, gain = row.gain(column);
        Elements{s.weights, s.dtype}.set(place, weight * gain);
        if constexpr (kBackward) {
          const A slope = counts ? weight * (loaded.grads[i] * gain - state.dot * norm) : 0;
          Elements{s.slopes, s.dtype}.set(place, slope * static_cast<A>(s.scale));
          if (s.mask_grad.data) write_mask_grad(row, column, slope);
        }
      }
    }
  }

  RAGGED_DEVICE void write_mask_grad(const Row<A>& row, int64_t column, A slope) const {
    A* out = static_cast<A*>(s.mask_grad.data);
    if (!s.mask_grad.in_blocks()) {
      out[row.first + column] = slope;
    } else if (column < row.end) {
      out[s.mask_grad.place(row.item, row.head, row.query, s.first_key + column)] = slope;
    }
  }
};

template <class Kernel>
void run(const Scores& scores) {
  const int64_t rows = scores.count * scores.heads * scores.rows;
  const int lane_bits = std::min(bits_for(divide_up(scores.columns, Kernel::kAtOnce)), 5);
  launch_blocks(divide_up(rows << lane_bits, Kernel::kThreads), Kernel{scores, rows, lane_bits});
}

}  // namespace attending

void weigh(const Scores& scores) {
  with_wide_float(scores.dtype, [&](auto zero) {
    using namespace attending;
    scores.grads ? run<Weigh<decltype(zero), true>>(scores) : run<Weigh<decltype(zero), false>>(scores);
  });
}

}  // namespace ragged::RAGGED_GRID
