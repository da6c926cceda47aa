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
  int64_t mask_start;  // the place of column 0
  uint64_t stream;

  RAGGED_DEVICE Row(const Scores& scores, int64_t number) : s(scores), first(number * s.columns) {
    const int64_t matrix = number / s.rows, slot = matrix / s.heads;
    item = s.items[slot], head = matrix - slot * s.heads, query = s.first_query + number - matrix * s.rows;
    begin = greater(query - s.left - s.first_key, 0);
    end = lesser(lesser(query + s.right + 1, s.keys.length(item)) - s.first_key, s.columns);
    if (query >= s.queries.length(item)) end = 0;
    const Pairs::Line line = s.mask.line(item, head, query);
    mask_start = s.mask.place(line, s.first_key);
    // The lengths may not have been checked yet, and no read must leave the mask.
    if (s.mask.data && s.mask.sizes[3] != 1) end = lesser(end, s.mask.sizes[3] - line.first_key - s.first_key);
    stream = s.dropout.seed ? s.dropout.stream((s.queries[item] + query) * s.heads + head) : 0;
  }

  RAGGED_DEVICE A gain(int64_t column) const {
    if (!s.dropout.seed) return 1;
    const auto low = static_cast<uint32_t>(stream), high = static_cast<uint32_t>(stream >> 32);
    return s.dropout.keeps(low, high, static_cast<uint32_t>(s.first_key + column)) ? static_cast<A>(s.dropout.gain) : 0;
  }
};

// A thread takes a few packets of kColumns neighbouring scores at once.
template <class A, int kColumns, bool kBackward>
struct Weigh {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = sizeof(A) > 4 ? 1 : 2;
  static constexpr int kPackets = 4;
  static constexpr int kAtOnce = kPackets * kColumns;
  using Values = Array<Array<A, kColumns>, kPackets>;
  struct Shared {};

  Scores s;
  int64_t rows;
  int lane_bits;

  RAGGED_DEVICE static A& at(Values& values, int i) { return values[i / kColumns][i % kColumns]; }
  // How far a thread's value `i` is from its first.
  RAGGED_DEVICE int distance(int i) const { return (i / kColumns * kColumns << lane_bits) + i % kColumns; }
  RAGGED_DEVICE int packets_before(int64_t end, int64_t column) const {
    const int64_t packets = divide_up(greater(end - column, 0), kColumns);
    return static_cast<int>(lesser((packets + (1 << lane_bits) - 1) >> lane_bits, kPackets));
  }

  RAGGED_DEVICE Values read(const void* data, const Row<A>& row, int64_t column) const {
    Values values;
    const Elements elements{data, c10::CppTypeToScalarType<A>::value};
    elements.read(row.first + column, distance(kColumns), packets_before(row.end, column), values);
    return values;
  }

  // A column that the query does not see has the score -inf.
  RAGGED_DEVICE Values read_scores(const Row<A>& row, int64_t column) const {
    const int begin = static_cast<int>(clamp(row.begin - column, 0, INT32_MAX));
    const int end = static_cast<int>(clamp(row.end - column, 0, INT32_MAX));
    Values scores = read(s.products, row, column);
    const auto sees = [&](int i) { return distance(i) >= begin && distance(i) < end; };
    RAGGED_UNROLL
    for (int i = 0; i < kAtOnce; ++i) at(scores, i) = sees(i) ? at(scores, i) * static_cast<A>(s.scale) : kLowest<A>;
    const auto apply_mask = [&](auto zero) {
      using T = decltype(zero);
      const T* mask = static_cast<const T*>(s.mask.data) + row.mask_start + column * s.mask.strides[3];
      T entries[kAtOnce] = {};
      RAGGED_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (sees(i)) entries[i] = mask[distance(i) * s.mask.strides[3]];
      }
      RAGGED_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if constexpr (std::is_same_v<T, uint8_t>) {
          if (!entries[i]) at(scores, i) = kLowest<A>;
        } else {
          at(scores, i) += static_cast<A>(entries[i]);
        }
      }
    };
    if (s.mask.data) s.mask.dtype == c10::kBool ? apply_mask(uint8_t{}) : with_stored_type<A>(s.mask.dtype, apply_mask);
    return scores;
  }

  RAGGED_DEVICE RowState<A> fold(const Row<A>& row, int64_t column) const {
    Values scores = read_scores(row, column), grads = kBackward ? read(s.grads, row, column) : Values{};
    RowState<A> state{SumOfExp<A>::none(), 0};
    A& peak = state.weights.peak;
    RAGGED_UNROLL
    for (int i = 0; i < kAtOnce; ++i) peak = at(scores, i) > peak ? at(scores, i) : peak;
    RAGGED_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const bool counts = at(scores, i) != kLowest<A>;
      const A weight = counts ? quick_exp(at(scores, i) - peak) : 0;
      state.weights.sum += weight;
      if constexpr (kBackward) state.dot += counts ? weight * at(grads, i) * row.gain(column + distance(i)) : 0;
    }
    return state;
  }

  RAGGED_DEVICE void operator()(Shared&) const {
    const int64_t number = (block_index() * kThreads + thread_index()) >> lane_bits;
    const int first = (thread_index() & ((1 << lane_bits) - 1)) * kColumns, step = kAtOnce << lane_bits;
    const Row<A> row(s, lesser(number, rows - 1));
    RowState<A> state{SumOfExp<A>::none(), 0};
    // A thread reads the same columns in both passes, since the second may overwrite them.
    for (int64_t column = (row.begin & -step) + first; column < row.end && number < rows; column += step)
      state = state + fold(row, column);
    for (int bit = 0; bit < lane_bits; ++bit) state = state + shuffle(state, thread_index() ^ (1 << bit));
    if (number >= rows) return;

    // A query that sees no key gets zeros. One with an infinite score gets nans.
    const A peak = state.weights.peak;
    const A norm = state.weights.sum == 0 ? 0 : 1 / state.weights.sum + (peak - peak);
    for (int64_t column = first; column < s.columns; column += step) {
      Values scores = read_scores(row, column), grads = kBackward ? read(s.grads, row, column) : Values{};
      RAGGED_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const bool counts = at(scores, i) != kLowest<A>;
        const A weight = counts ? quick_exp(at(scores, i) - peak) * norm : 0, gain = row.gain(column + distance(i));
        at(scores, i) = weight * gain;
        if constexpr (kBackward) {
          const A slope = counts ? weight * (at(grads, i) * gain - state.dot * norm) : 0;
          at(grads, i) = slope * static_cast<A>(s.scale);
          if (s.mask_grad.data && column + distance(i) < s.columns) write_mask_grad(row, column + distance(i), slope);
        }
      }
      const int packets = packets_before(s.columns, column);
      Elements{s.weights, s.dtype}.write(row.first + column, distance(kColumns), packets, scores);
      if constexpr (kBackward)
        Elements{s.slopes, s.dtype}.write(row.first + column, distance(kColumns), packets, grads);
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

template <class A, int kColumns>
void run(const Scores& scores) {
  using Forward = Weigh<A, kColumns, false>;
  const int64_t rows = scores.count * scores.heads * scores.rows;
  const int lane_bits = std::min(bits_for(divide_up(scores.columns, Forward::kAtOnce)), 5);
  const int64_t blocks = divide_up(rows << lane_bits, Forward::kThreads);
  if (scores.grads) return launch_blocks(blocks, Weigh<A, kColumns, true>{scores, rows, lane_bits});
  launch_blocks(blocks, Forward{scores, rows, lane_bits});
}

}  // namespace attending

void weigh(const Scores& scores) {
  if (scores.dtype == c10::kDouble) return attending::run<double, 1>(scores);
  scores.columns % 4 == 0 ? attending::run<float, 4>(scores) : attending::run<float, 1>(scores);
}

}  // namespace ragged::RAGGED_GRID
