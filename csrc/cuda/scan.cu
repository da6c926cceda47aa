// A row for each row, from all rows of its item: softmax, log_softmax and cumsum.
#include "cuda/along.h"

namespace ragged::RAGGED_GRID {
namespace scanning {

template <class A>
struct Softmax : Along<A, SumOfExp<A>, Writes::kRows> {
  struct Summary {
    A peak, norm;
  };
  bool log;

  // As in torch, an infinite peak makes the whole column nan.
  RAGGED_DEVICE Summary finish(const SumOfExp<A>& state, const Column&) const {
    return {state.peak, (log ? std::log(state.sum) : 1 / state.sum) + (state.peak - state.peak)};
  }
  RAGGED_DEVICE A map(const Summary& all, A x, A) const {
    return log ? x - all.peak - all.norm : quick_exp(x - all.peak) * all.norm;
  }
};

template <class A>
struct SoftmaxBackward : Along<A, Sum<A>, Writes::kRows, 2> {
  using Summary = A;
  bool log;

  RAGGED_DEVICE Sum<A> add(const Sum<A>& sum, A result, A grad, int64_t) const {
    return sum + Sum<A>::of(log ? grad : grad * result);
  }
  RAGGED_DEVICE A finish(const Sum<A>& sum, const Column&) const { return sum.value(); }
  RAGGED_DEVICE A map(A sum, A result, A grad) const {
    return log ? grad - std::exp(result) * sum : result * (grad - sum);
  }
};

template <class A>
using Cumsum = Along<A, Sum<A>, Writes::kRunningSums>;

}  // namespace scanning

void softmax(const Batch& batch, bool log, void* out) {
  with_wide_float(batch.dtype, [&](auto zero) {
    run_along(scanning::Softmax<decltype(zero)>{{{batch.values, batch.dtype}, {}, {out, batch.dtype}}, log}, batch);
  });
}

void softmax_backward(const Batch& batch, bool log, const void* grad, void* out) {
  const Elements results{batch.values, batch.dtype}, grads{grad, batch.dtype};
  with_wide_float(batch.dtype, [&](auto zero) {
    run_along(scanning::SoftmaxBackward<decltype(zero)>{{results, grads, {out, batch.dtype}}, log}, batch);
  });
}

void cumsum(const Batch& batch, bool reverse, void* out) {
  const auto typed = [&](auto zero) {
    run_along(scanning::Cumsum<decltype(zero)>{{batch.values, batch.dtype}, {}, {out, batch.dtype}}, batch, reverse);
  };
  batch.dtype == c10::kLong ? typed(int64_t{}) : with_wide_float(batch.dtype, typed);
}

}  // namespace ragged::RAGGED_GRID
