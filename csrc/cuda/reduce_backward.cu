// The first derivatives of the reductions that need the values.
#include "cuda/along.h"

namespace ragged::RAGGED_GRID {
namespace reducing {

template <class A, class State>
struct Backward : Along<A, State, Writes::kRows> {
  static constexpr bool kIsHeavy = true;
  Elements results;
  Elements grads;

  RAGGED_DEVICE A result(const Column& column) const { return results.get<A>(column.place); }
  RAGGED_DEVICE A grad(const Column& column) const { return grads.get<A>(column.place); }
};

// What the result for a row is made from.
template <class A>
struct Terms {
  A center, factor;
};

// How many rows equal `wanted`.
template <class A>
struct Hits {
  A wanted, count;

  static RAGGED_DEVICE Hits none() { return {0, 0}; }
  RAGGED_DEVICE Hits operator+(const Hits& other) const { return {wanted, count + other.count}; }
};

// Ties share the gradient evenly.
template <class A>
struct ExtremeBackward : Backward<A, Hits<A>> {
  using Summary = Terms<A>;

  RAGGED_DEVICE Hits<A> start(const Column& column) const { return {this->result(column), 0}; }
  RAGGED_DEVICE Hits<A> add(const Hits<A>& hits, A x, A, int64_t) const {
    return {hits.wanted, hits.count + (x == hits.wanted)};
  }
  // No row equals an initial value that won, and none equals a nan, whose gradient is nan as in torch.
  RAGGED_DEVICE Summary finish(const Hits<A>& hits, const Column& column) const {
    const A best = this->result(column);
    return {best, this->grad(column) / (hits.count == 0 && best == best ? 1 : hits.count)};
  }
  RAGGED_DEVICE A map(const Summary& terms, A x, A) const { return static_cast<A>(x == terms.center) * terms.factor; }
};

template <class A>
struct NonzeroProduct {
  A value, zeros;

  static RAGGED_DEVICE NonzeroProduct none() { return {1, 0}; }
  static RAGGED_DEVICE NonzeroProduct of(A x) { return {x == 0 ? 1 : x, static_cast<A>(x == 0)}; }
  RAGGED_DEVICE NonzeroProduct operator+(const NonzeroProduct& other) const {
    return {value * other.value, zeros + other.zeros};
  }
};

// The product of the other rows, without dividing by a zero.
template <class A>
struct ProdBackward : Backward<A, NonzeroProduct<A>> {
  using Summary = NonzeroProduct<A>;

  RAGGED_DEVICE Summary finish(const Summary& all, const Column& column) const {
    return {all.value * this->grad(column), all.zeros};
  }
  RAGGED_DEVICE A map(const Summary& all, A x, A) const {
    const Summary own = Summary::of(x);
    return all.value / own.value * static_cast<A>(all.zeros == own.zeros);
  }
};

struct Nothing {
  int unused;

  static RAGGED_DEVICE Nothing none() { return {}; }
  template <class A>
  static RAGGED_DEVICE Nothing of(A) {
    return {};
  }
  RAGGED_DEVICE Nothing operator+(const Nothing&) const { return {}; }
};

template <class A>
struct LogSumExpBackward : Backward<A, Nothing> {
  using Summary = Terms<A>;

  RAGGED_DEVICE Summary finish(const Nothing&, const Column& column) const {
    return {this->result(column), this->grad(column)};
  }
  RAGGED_DEVICE A map(const Summary& terms, A x, A) const { return std::exp(x - terms.center) * terms.factor; }
};

template <class A>
struct VarianceBackward : Backward<A, Sum<A>> {
  using Summary = Terms<A>;
  A correction;

  RAGGED_DEVICE Summary finish(const Sum<A>& sum, const Column& column) const {
    const A count = static_cast<A>(column.length), freedom = count - correction;
    return {sum.value() / count, this->grad(column) * (2 / (freedom > 0 ? freedom : 0))};
  }
  RAGGED_DEVICE A map(const Summary& terms, A x, A) const { return (x - terms.center) * terms.factor; }
};

}  // namespace reducing

void reduce_backward(Reduction reduction, const Batch& batch, double correction, const void* result, const void* grad,
                     void* output) {
  using namespace reducing;
  const Elements values{batch.values, batch.dtype}, out{output, batch.dtype};
  const Elements results{result, batch.dtype}, grads{grad, batch.dtype};
  with_wide_float(batch.dtype, [&](auto zero) {
    using A = decltype(zero);
    switch (reduction) {
      case Reduction::kProd:
        return run_along(ProdBackward<A>{{{values, {}, out}, results, grads}}, batch);
      case Reduction::kLogSumExp:
        return run_along(LogSumExpBackward<A>{{{values, {}, out}, results, grads}}, batch);
      case Reduction::kVar:
        return run_along(VarianceBackward<A>{{{values, {}, out}, results, grads}, static_cast<A>(correction)}, batch);
      default:
        return run_along(ExtremeBackward<A>{{{values, {}, out}, results, grads}}, batch);
    }
  });
}

}  // namespace ragged::RAGGED_GRID
