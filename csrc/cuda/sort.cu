// Stable sorting within each item: one radix sort of all elements, with the item and the column above the value in each
// key. A few top rows are found one after another instead, with a pass over the values for each.
#include "cuda/along.h"

namespace ragged::RAGGED_GRID {
namespace sorting {

constexpr int64_t kMostPasses = 16;
constexpr int64_t kElementsAtOnce = 1 << 27;  // each takes 24 bytes of scratch

// Maps the bits of a value to an unsigned number in the wanted order. All nans are equal and largest, and -0 equals 0.
struct Order {
  int bits;
  bool is_signed;
  uint64_t infinity;  // 0 for integers
  bool descending;

  static Order of(c10::ScalarType dtype, bool descending) {
    const uint64_t infinity = dtype == c10::kHalf       ? 0x7c00
                              : dtype == c10::kBFloat16 ? 0x7f80
                              : dtype == c10::kFloat    ? 0x7f800000
                              : dtype == c10::kDouble   ? 0x7ff0000000000000
                                                        : 0;
    return {static_cast<int>(8 * c10::elementSize(dtype)), c10::isSignedType(dtype), infinity, descending};
  }

  template <class Word>
  RAGGED_DEVICE Word operator()(Word word) const {
    constexpr Word kSign = Word{1} << (8 * sizeof(Word) - 1);
    Word key = is_signed ? word ^ kSign : word;
    if (infinity) {
      const Word size = word & ~kSign;
      key = size > static_cast<Word>(infinity) ? ~Word{0} : word & kSign ? kSign - size : kSign + size;
    }
    return descending ? ~key : key;
  }
};

// The least rank from `floor` on. A rank is a key above a row number.
struct LeastRank {
  uint64_t rank, floor;

  static RAGGED_DEVICE LeastRank none() { return {UINT64_MAX, 0}; }
  RAGGED_DEVICE LeastRank operator+(const LeastRank& other) const {
    return {other.rank < rank ? other.rank : rank, floor};
  }
};

// Finds row `turn` of the result, from the one before it.
struct NextRow : Along<float, LeastRank, Writes::kItems> {
  static constexpr bool kIsHeavy = true;
  Order order;
  int64_t width, k, turn;
  int64_t* indices;

  RAGGED_DEVICE uint64_t rank(float x, int64_t row) const {
    uint32_t word;
    memcpy(&word, &x, sizeof(x));
    return uint64_t{order(word)} << 32 | static_cast<uint32_t>(row);
  }
  RAGGED_DEVICE int64_t place(const Column& column) const { return (column.item * k + turn) * width + column.number; }
  RAGGED_DEVICE float value(const Column& column, int64_t row) const {
    return within(row, column.length) ? first.get<float>((column.first_row + row) * width + column.number) : 0;
  }

  RAGGED_DEVICE LeastRank start(const Column& column) const {
    if (turn == 0) return LeastRank::none();
    const int64_t row = indices[place(column) - width];
    return {UINT64_MAX, rank(value(column, row), row) + 1};
  }
  RAGGED_DEVICE LeastRank add(const LeastRank& least, float x, float, int64_t row) const {
    const uint64_t own = rank(x, row);
    return {own >= least.floor && own < least.rank ? own : least.rank, least.floor};
  }
  RAGGED_DEVICE void finish(const LeastRank& least, const Column& column) const {
    const int64_t row = static_cast<uint32_t>(least.rank);
    indices[place(column)] = row;
    if (out.data) out.set(place(column), value(column, row));
  }
};

// Sorts the `columns` from `first` on. An element's number is its row times `columns`, plus its column among those.
template <class Word>
void sort_columns(const Batch& batch, Order order, int64_t k, int64_t first, uint32_t columns, Word* out,
                  int64_t* indices) {
  const Offsets offsets = batch.offsets;
  const int64_t count = offsets.total * columns, width = batch.width;
  const Word* values = static_cast<const Word*>(batch.values) + first;
  const Scratch<uint64_t> key_memory(2 * count);
  const Scratch<uint32_t> number_memory(2 * count);
  uint64_t* keys[2] = {key_memory.data(), key_memory.data() + count};
  uint32_t* numbers[2] = {number_memory.data(), number_memory.data() + count};
  const int line_bits = bits_for(offsets.items * columns);
  const bool fits = order.bits + line_bits <= 64;  // else a second sort, by item and column, keeps the first's order

  for_each(count, [=, keys = keys[0], numbers = numbers[0]] RAGGED_LAMBDA(int64_t i) {
    const uint32_t number = static_cast<uint32_t>(i), row = number / columns, column = number % columns;
    uint64_t key = order(values[row * width + column]);
    if (fits && line_bits > 0) key |= static_cast<uint64_t>(offsets.find(row) * columns + column) << order.bits;
    keys[i] = key, numbers[i] = number;
  });
  sort_pairs(keys, numbers, count, order.bits + (fits ? line_bits : 0));
  if (!fits) {
    for_each(count, [=, keys = keys[0], numbers = numbers[0]] RAGGED_LAMBDA(int64_t i) {
      keys[i] = offsets.find(numbers[i] / columns) * columns + numbers[i] % columns;
    });
    sort_pairs(keys, numbers, count, line_bits);
  }
  for_each((k < 0 ? offsets.total : offsets.items * k) * columns, [=, numbers = numbers[0]] RAGGED_LAMBDA(int64_t i) {
    const int64_t row = i / columns, column = i - row * columns, item = k < 0 ? offsets.find(row) : row / k;
    const int64_t start = offsets[item], rank = row - (k < 0 ? start : item * k);
    const int64_t sorted = clamp(start * columns + column * offsets.length(item) + rank, 0, count - 1);
    const int64_t source = numbers[sorted] / columns;
    indices[row * width + first + column] = source - start;
    if (out) out[row * width + first + column] = values[source * width + column];
  });
}

}  // namespace sorting

void sort(const Batch& batch, bool descending, int64_t k, void* out, int64_t* indices) {
  using namespace sorting;
  const int64_t total = batch.offsets.total;
  TORCH_CHECK(total < UINT32_MAX, "sort: a GPU sorts fewer than 2^32 - 1 rows at once, but got ", total, ".");
  if (k >= 0 && k <= kMostPasses && c10::isFloatingType(batch.dtype) && batch.dtype != c10::kDouble) {
    const Elements values{batch.values, batch.dtype};
    NextRow next{{values, {}, {out, batch.dtype}}, Order::of(c10::kFloat, descending), batch.width, k, 0, indices};
    for (; next.turn < k; ++next.turn) run_along(next, batch);
    return;
  }
  kernels().items.check(batch.offsets, batch.limits, nullptr);
  if (total == 0) return;
  const int64_t most = greater(kElementsAtOnce / total, 1);
  with_word(c10::elementSize(batch.dtype), [&](auto zero) {
    using Word = decltype(zero);
    if constexpr (std::is_integral_v<Word>) {
      for (int64_t first = 0; first < batch.width; first += most) {
        sort_columns(batch, Order::of(batch.dtype, descending), k, first,
                     static_cast<uint32_t>(lesser(most, batch.width - first)), static_cast<Word*>(out), indices);
      }
    }
  });
}

}  // namespace ragged::RAGGED_GRID
