// Reductions of each item to one row.
#include "cuda/along.h"

namespace ragged::RAGGED_GRID {
namespace reducing {

template <class A>
struct Total : Along<A, Sum<A>, Writes::kItems> {
  bool mean;

  RAGGED_DEVICE void finish(const Sum<A>& sum, const Column& column) const {
    A result = sum.value();
    if constexpr (std::is_floating_point_v<A>) result /= mean ? static_cast<A>(column.length) : 1;
    this->out.set(column.place, result);
  }
};

template <class A>
struct Prod : Along<A, Product<A>, Writes::kItems> {
  RAGGED_DEVICE void finish(const Product<A>& product, const Column& column) const {
    this->out.set(column.place, product.value);
  }
};

// Turns the order round if `smallest`, and is its own inverse.
template <class A>
RAGGED_DEVICE A turned(A x, bool smallest) {
  if constexpr (std::is_integral_v<A>) {
    return smallest ? ~x : x;
  } else {
    return smallest ? -x : x;
  }
}

template <class A>
struct Extreme : Along<A, Largest<A>, Writes::kItems> {
  bool smallest;

  RAGGED_DEVICE Largest<A> add(const Largest<A>& best, A x, A, int64_t) const {
    return best + Largest<A>::of(turned(x, smallest));
  }
  RAGGED_DEVICE void finish(const Largest<A>& best, const Column& column) const {
    const bool needs_byte = column.length == 0 && this->out.dtype == c10::ScalarType::Byte;  // it has no infinity
    this->out.set(column.place, needs_byte ? A(smallest ? 255 : 0) : turned(best.value, smallest));
  }
};

// The first row wins a tie. Row is unsigned, so that the -1 of no row loses.
template <class A, class Row>
struct LargestAt {
  Largest<A> best;
  Row row;

  static RAGGED_DEVICE LargestAt none() { return {Largest<A>::none(), static_cast<Row>(-1)}; }
  RAGGED_DEVICE LargestAt operator+(const LargestAt& other) const {
    const bool yields = other.best.beats(best) || (other.row < row && !best.beats(other.best));
    return {{yields ? other.best.value : best.value}, yields ? other.row : row};
  }
};

template <class A, class Row>
struct ExtremeAt : Along<A, LargestAt<A, Row>, Writes::kItems> {
  using State = LargestAt<A, Row>;
  bool smallest;
  int64_t* indices;

  RAGGED_DEVICE State add(const State& best, A x, A, int64_t row) const {
    // A thread's rows come in order, so a later one must beat the best.
    const Largest<A> own{turned(x, smallest)};
    const bool wins = own.beats(best.best) || best.row == State::none().row;
    return {{wins ? own.value : best.best.value}, wins ? static_cast<Row>(row) : best.row};
  }
  RAGGED_DEVICE void finish(const State& found, const Column& column) const {
    this->out.set(column.place, turned(found.best.value, smallest));
    indices[column.place] = column.length > 0 ? static_cast<int64_t>(found.row) : -1;
  }
};

template <class A>
struct LogSumExp : Along<A, SumOfExp<A>, Writes::kItems> {
  RAGGED_DEVICE void finish(const SumOfExp<A>& state, const Column& column) const {
    this->out.set(column.place, state.peak + std::log(state.sum));
  }
};

// Of the distances from the item's first row, so that a large mean costs no precision.
template <class A>
struct ShiftedMoments {
  Moments<A> moments;
  A origin;

  static RAGGED_DEVICE ShiftedMoments none() { return {Moments<A>::none(), 0}; }
  RAGGED_DEVICE ShiftedMoments operator+(const ShiftedMoments& other) const {
    return {moments + other.moments, origin};
  }
};

template <class A>
struct Variance : Along<A, ShiftedMoments<A>, Writes::kItems> {
  using State = ShiftedMoments<A>;
  static constexpr bool kIsHeavy = true;
  A correction;
  int64_t width;

  RAGGED_DEVICE State start(const Column& column) const {
    return {Moments<A>::none(), this->first.template get<A>(column.first_row * width + column.number)};
  }
  RAGGED_DEVICE State add(const State& state, A x, A, int64_t) const {
    return state + State{Moments<A>::of(x - state.origin), 0};
  }
  RAGGED_DEVICE void finish(const State& state, const Column& column) const {
    const A freedom = static_cast<A>(column.length) - correction;
    this->out.set(column.place, state.moments.squares / (freedom > 0 && column.length > 0 ? freedom : 0));
  }
};

template <class A>
void extreme(const Batch& batch, bool smallest, void* output, int64_t* indices) {
  const Elements values{batch.values, batch.dtype}, out{output, batch.dtype};
  if (!indices) return run_along(Extreme<A>{{values, {}, out}, smallest}, batch);
  if constexpr (std::is_same_v<A, float>) {
    if (batch.offsets.total < UINT32_MAX)
      return run_along(ExtremeAt<A, uint32_t>{{values, {}, out}, smallest, indices}, batch);
  }
  along::run<1>(ExtremeAt<A, uint64_t>{{values, {}, out}, smallest, indices}, batch, false);
}

}  // namespace reducing

void reduce(Reduction reduction, const Batch& batch, double correction, void* output, int64_t* indices) {
  using namespace reducing;
  const Elements values{batch.values, batch.dtype};
  if (reduction == Reduction::kMax || reduction == Reduction::kMin) {
    const auto typed = [&](auto zero) {
      extreme<decltype(zero)>(batch, reduction == Reduction::kMin, output, indices);
    };
    return batch.dtype == c10::kLong ? typed(int64_t{}) : with_wide_float(batch.dtype, typed);
  }
  const bool counts = batch.dtype == c10::kLong || batch.dtype == c10::kByte;
  const Elements out{output, counts ? c10::kLong : batch.dtype};
  if (batch.dtype == c10::kComplexDouble) return run_along(Prod<c10::complex<double>>{{values, {}, out}}, batch);
  const auto typed = [&](auto zero) {
    using A = decltype(zero);
    if (reduction == Reduction::kProd) return run_along(Prod<A>{{values, {}, out}}, batch);
    if constexpr (std::is_floating_point_v<A>) {
      if (reduction == Reduction::kLogSumExp) return run_along(LogSumExp<A>{{values, {}, out}}, batch);
      if (reduction == Reduction::kVar)
        return run_along(Variance<A>{{values, {}, out}, static_cast<A>(correction), batch.width}, batch);
    }
    run_along(Total<A>{{values, {}, out}, reduction == Reduction::kMean}, batch);
  };
  counts ? typed(int64_t{}) : with_wide_float(batch.dtype, typed);
}

}  // namespace ragged::RAGGED_GRID
