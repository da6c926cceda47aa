// Kernels along the rows of each item. Items are cut into pieces at every multiple of kPieceRows, a thread takes one
// column of one piece, and the pieces' results are a shorter batch that is treated the same way. The number of pieces
// follows from the sizes alone, so nothing waits for the host, and nothing is atomic, so results repeat bit for bit.
#include <limits>

#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {
namespace items {

constexpr int64_t kPieceRows = 128;

struct Piece {
  int64_t item;
  int64_t begin;
  int64_t end;
};

// Item i has the pieces from i + offsets[i] / kPieceRows on: one for each tile of rows that it touches.
struct Pieces {
  Offsets offsets;
  bool whole_items;

  RAGGED_INLINE int64_t first(int64_t item) const { return item + (whole_items ? 0 : offsets[item] / kPieceRows); }
  RAGGED_INLINE int64_t count() const { return offsets.items + (whole_items ? 0 : offsets.total / kPieceRows); }

  RAGGED_INLINE Piece operator[](int64_t piece) const {
    if (whole_items) return {piece, offsets[piece], offsets[piece + 1]};
    const int64_t item = last_at_most(offsets.items, piece, [this](int64_t i) { return first(i); });
    const int64_t tile = (piece - item) * kPieceRows;
    return {item, greater(offsets[item], tile), lesser(offsets[item + 1], tile + kPieceRows)};
  }
};

template <class A>
RAGGED_INLINE A combine(Reduction reduction, A a, A b) {
  if constexpr (std::is_same_v<A, c10::complex<double>>) {
    return a * b;
  } else {
    if (reduction == Reduction::kMax) return a >= b || a != a ? a : b;
    if (reduction == Reduction::kMin) return a <= b || a != a ? a : b;
    using Wrapping = std::conditional_t<std::is_integral_v<A>, uint64_t, A>;
    return static_cast<A>(reduction == Reduction::kSum ? Wrapping(a) + Wrapping(b) : Wrapping(a) * Wrapping(b));
  }
}

template <class A>
A identity(Reduction reduction) {
  if constexpr (std::is_arithmetic_v<A>) {
    using Limits = std::numeric_limits<A>;
    if (reduction == Reduction::kMax) return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
    if (reduction == Reduction::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  }
  return A(reduction == Reduction::kProd ? 1.0 : 0.0);
}

template <class A, class T>
void fold_pieces(Reduction reduction, Pieces pieces, int64_t width, const T* values, A* out) {
  const A start = identity<A>(reduction);
  for_each(pieces.count() * width, [=] RAGGED_DEVICE(int64_t i) {
    const Piece piece = pieces[i / width];
    const T* column = values + i % width;
    A result = start;
    for (int64_t row = piece.begin; row < piece.end; ++row)
      result = combine(reduction, result, static_cast<A>(column[row * width]));
    out[i] = result;
  });
}

// The pieces as the rows of a batch.
inline Offsets offsets_of(Pieces pieces, int64_t* starts) {
  for_each(pieces.offsets.items + 1, [=] RAGGED_DEVICE(int64_t item) { starts[item] = pieces.first(item); });
  return {{starts}, pieces.offsets.items, pieces.count()};
}

// No item is longer than `longest`.
template <class A, class T>
void fold_items(Reduction reduction, Offsets offsets, int64_t longest, int64_t width, const T* values, A* out) {
  const Pieces pieces{offsets, longest <= 4 * kPieceRows};
  if (pieces.whole_items) return fold_pieces(reduction, pieces, width, values, out);
  const Scratch<A> partial(pieces.count() * width);
  const Scratch<int64_t> starts(offsets.items + 1);
  fold_pieces(reduction, pieces, width, values, partial.data());
  fold_items<A, A>(reduction, offsets_of(pieces, starts.data()), longest / kPieceRows + 2, width, partial.data(), out);
}

// `carries` has, for each piece, the sum up to its end.
template <class A, class T>
void scan_pieces(Pieces pieces, int64_t width, bool reverse, const T* values, const A* carries, T* out) {
  for_each(pieces.count() * width, [=] RAGGED_DEVICE(int64_t i) {
    const int64_t number = i / width, column = i % width, before = reverse ? number + 1 : number - 1;
    const Piece piece = pieces[number];
    const bool carried =
        within(before, pieces.count()) && before >= pieces.first(piece.item) && before < pieces.first(piece.item + 1);
    A sum = carried ? carries[before * width + column] : A(0);
    for (int64_t step = 0; step < piece.end - piece.begin; ++step) {
      const int64_t at = (reverse ? piece.end - 1 - step : piece.begin + step) * width + column;
      sum = combine(Reduction::kSum, sum, static_cast<A>(values[at]));
      out[at] = static_cast<T>(sum);
    }
  });
}

template <class A, class T>
void scan_items(Offsets offsets, int64_t longest, int64_t width, bool reverse, const T* values, T* out) {
  const Pieces pieces{offsets, longest <= 4 * kPieceRows};
  if (pieces.whole_items) return scan_pieces<A>(pieces, width, reverse, values, nullptr, out);
  const Scratch<A> carries(pieces.count() * width);
  const Scratch<int64_t> starts(offsets.items + 1);
  fold_pieces(Reduction::kSum, pieces, width, values, carries.data());
  scan_items<A, A>(offsets_of(pieces, starts.data()), longest / kPieceRows + 2, width, reverse, carries.data(),
                   carries.data());
  scan_pieces<A>(pieces, width, reverse, values, carries.data(), out);
}

void check(Offsets offsets) {
  for_each(offsets.items + 1, [=] RAGGED_DEVICE(int64_t i) {
    RAGGED_ASSERT(offsets.valid(i), "offsets must rise from 0 to the number of rows");
  });
}

void fold(Reduction reduction, const Batch& batch, void* out) {
  const auto typed = [&](auto wide, auto narrow) {
    fold_items(reduction, batch.offsets, batch.offsets.total, batch.width,
               static_cast<const decltype(narrow)*>(batch.values), static_cast<decltype(wide)*>(out));
  };
  switch (batch.dtype) {
    case c10::kByte:
      return typed(int64_t{}, uint8_t{});
    case c10::kLong:
      return typed(int64_t{}, int64_t{});
    case c10::kHalf:
      return typed(double{}, c10::Half{});
    case c10::kBFloat16:
      return typed(double{}, c10::BFloat16{});
    case c10::kFloat:
      return typed(double{}, float{});
    case c10::kDouble:
      return typed(double{}, double{});
    default:
      return typed(c10::complex<double>{}, c10::complex<double>{});
  }
}

void cumsum(const Batch& batch, bool reverse, void* out) {
  const auto typed = [&](auto wide, auto narrow) {
    using T = decltype(narrow);
    scan_items<decltype(wide)>(batch.offsets, batch.offsets.total, batch.width, reverse,
                               static_cast<const T*>(batch.values), static_cast<T*>(out));
  };
  if (batch.dtype == c10::kLong) return typed(int64_t{}, int64_t{});
  batch.dtype == c10::kFloat ? typed(double{}, float{}) : typed(double{}, double{});
}

// A sum of short sums, so that a long item loses no precision.
template <class T>
RAGGED_DEVICE T long_dot(const T* a, int64_t a_stride, const T* b, int64_t b_stride, int64_t steps) {
  double sum = 0;
  for (int64_t begin = 0; begin < steps; begin += kPieceRows) {
    T part = 0;
    for (int64_t k = begin; k < lesser(begin + kPieceRows, steps); ++k) part += a[k * a_stride] * b[k * b_stride];
    sum += part;
  }
  return static_cast<T>(sum);
}

// A thread to an element of the result.
template <class T>
void matmul_typed(const Products& products) {
  const Batch batch = products.batch;
  const int64_t inner = batch.width, columns = products.columns;
  for_each((products.transposed ? batch.offsets.items * inner : batch.offsets.total) * columns, [=] RAGGED_DEVICE(
                                                                                                    int64_t i) {
    const int64_t row = i / columns, item = products.transposed ? row / inner : batch.offsets.find(row);
    const int64_t first = batch.offsets[item], steps = products.transposed ? batch.offsets.length(item) : inner;
    const int64_t* strides = products.other_strides;
    const T* a =
        static_cast<const T*>(batch.values) + (products.transposed ? first * inner + row % inner : row * inner);
    const T* b = static_cast<const T*>(products.other) +
                 (products.transposed ? first * strides[1] : item * strides[0]) + i % columns * strides[2];
    static_cast<T*>(products.out)[i] = long_dot(a, products.transposed ? inner : 1, b, strides[1], steps);
  });
}

void matmul(const Products& products) {
  products.batch.dtype == c10::kFloat ? matmul_typed<float>(products) : matmul_typed<double>(products);
}

// The offsets were checked against the sizes by earlier launches.
template <class T>
void matmul_blocks_typed(const BlockProducts& p) {
  for_each(p.heads * p.out_offsets.total, [=] RAGGED_DEVICE(int64_t i) {
    const int64_t head = i / p.out_offsets.total, place = i % p.out_offsets.total, item = p.out_offsets.find(place);
    const int64_t rows = p.sizes[3 * item], inner = p.sizes[3 * item + 1], columns = p.sizes[3 * item + 2];
    const int64_t row = (place - p.out_offsets[item]) / columns, column = (place - p.out_offsets[item]) % columns;
    const T* a = static_cast<const T*>(p.a.data) + head * p.a.offsets.total + p.a.offsets[item];
    const T* b = static_cast<const T*>(p.b.data) + head * p.b.offsets.total + p.b.offsets[item];
    static_cast<T*>(p.out)[i] =
        long_dot(a + (p.a.transposed ? row : row * inner), p.a.transposed ? rows : 1,
                 b + (p.b.transposed ? column * inner : column), p.b.transposed ? 1 : columns, inner);
  });
}

void matmul_blocks(const BlockProducts& products) {
  products.dtype == c10::kFloat ? matmul_blocks_typed<float>(products) : matmul_blocks_typed<double>(products);
}

}  // namespace items

ItemKernels item_kernels() {
  return {items::cumsum, items::matmul, items::matmul_blocks, items::fold, items::check};
}

}  // namespace ragged::RAGGED_GRID
