// What a thread knows of the rows that it has seen. `none()` stands for no rows, `of(x)` for one, and + joins two.
#pragma once

#include "cuda/elements.h"

namespace ragged::RAGGED_GRID {

template <class A>
constexpr A kHighest =
    std::numeric_limits<A>::has_infinity ? std::numeric_limits<A>::infinity() : std::numeric_limits<A>::max();
template <class A>
constexpr A kLowest = std::numeric_limits<A>::has_infinity ? -kHighest<A> : std::numeric_limits<A>::lowest();

// Integers wrap.
template <class A>
RAGGED_DEVICE A plus(A a, A b) {
  if constexpr (std::is_integral_v<A>) {
    return static_cast<A>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  } else {
    return a + b;
  }
}

// Keeps what each addition rounds off, which makes float32 about as exact as double, at the speed of float32.
template <class A>
struct Sum {
  A high, low;

  static RAGGED_DEVICE Sum none() { return {0, 0}; }
  static RAGGED_DEVICE Sum of(A x) { return {x, -A(0)}; }  // adding -0 compiles to nothing
  RAGGED_DEVICE Sum operator+(const Sum& other) const {
    const A sum = high + other.high, from_other = sum - high;
    return {sum, low + other.low + ((high - (sum - from_other)) + (other.high - from_other))};
  }
  // Beside an infinity, `low` is a nan.
  RAGGED_DEVICE A value() const { return low == low ? high + low : high; }
};

template <>
struct Sum<int64_t> {
  int64_t total;

  static RAGGED_DEVICE Sum none() { return {0}; }
  static RAGGED_DEVICE Sum of(int64_t x) { return {x}; }
  RAGGED_DEVICE Sum operator+(const Sum& other) const { return {plus(total, other.total)}; }
  RAGGED_DEVICE int64_t value() const { return total; }
};

template <class A>
struct Product {
  A value;

  static RAGGED_DEVICE Product none() { return {A(1)}; }
  static RAGGED_DEVICE Product of(A x) { return {x}; }
  RAGGED_DEVICE Product operator+(const Product& other) const { return {product(value, other.value)}; }
};

// A nan wins.
template <class A>
struct Largest {
  A value;

  static RAGGED_DEVICE Largest none() { return {kLowest<A>}; }
  static RAGGED_DEVICE Largest of(A x) { return {x}; }
  RAGGED_DEVICE bool beats(const Largest& other) const { return !(value <= other.value) && other.value == other.value; }
  RAGGED_DEVICE Largest operator+(const Largest& other) const {
    return {value >= other.value || value != value ? value : other.value};
  }
};

// The sum of exp(x - peak).
template <class A>
struct SumOfExp {
  A peak, sum;

  static RAGGED_DEVICE SumOfExp none() { return {kLowest<A>, 0}; }
  static RAGGED_DEVICE SumOfExp of(A x) { return {x, 1}; }
  // What the sum of the one with the lower peak is multiplied by.
  RAGGED_DEVICE A shrink(const SumOfExp& other) const {
    return quick_exp(peak == other.peak ? A(0) : -std::abs(peak - other.peak));
  }
  RAGGED_DEVICE SumOfExp operator+(const SumOfExp& other) const {
    const A factor = shrink(other);
    return other.peak > peak ? SumOfExp{other.peak, sum * factor + other.sum}
                             : SumOfExp{peak, other.sum * factor + sum};
  }
};

// Welford's: the count, the mean, and the sum of the squared deviations from it.
template <class A>
struct Moments {
  A count, mean, squares;

  static RAGGED_DEVICE Moments none() { return {0, 0, 0}; }
  static RAGGED_DEVICE Moments of(A x) { return {1, x, x - x}; }  // a nan for an infinity
  RAGGED_DEVICE Moments operator+(const Moments& other) const {
    const A total = count + other.count, gap = other.mean - mean, divisor = total > 0 ? total : 1;
    A share;
    if constexpr (std::is_same_v<A, float>) {
      share = count == 0 ? 1 : quick_divide(other.count, divisor);
    } else {
      share = other.count / divisor;
    }
    return {total, mean + gap * share, squares + other.squares + gap * (count * share) * gap};
  }
};

}  // namespace ragged::RAGGED_GRID
