// Reductions of each item, and their first derivatives.
#pragma once

#include "cpu/vector/item.h"

namespace ragged::cpu::CPU_CAPABILITY {

template <class Op, class Wide, class T, class Out>
void reduce_plainly(const Batch& batch, const T* values, Out* out, bool mean) {
  for_each_item<Wide>(batch, 1, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips result;
    reduce_values<Op>(item, values, result);
    for (int64_t k = 0; k < item.strips(); ++k) {
      if constexpr (std::is_same_v<Op, Sum> && std::is_floating_point_v<A>) {
        if (mean) result[k] /= V(static_cast<A>(item.rows));
      }
      item.write_result(out, k, result[k]);
    }
  });
}

// The first row that holds `best`, or a nan. An empty item gives -1.
template <class I, class T>
C10_ALWAYS_INLINE void find_first(const I& item, const T* values, typename I::Strips& best, int64_t* indices) {
  RAGGED_ITEM_TYPES(item);
  if (item.strips() == 1 && item.rows > 0 && item.rows <= item.kFewRows) {  // too few numbers for vectors to pay
    A wanted[V::size()];
    best[0].store(wanted);
    for (int64_t i = 0; i < item.useful_lanes(); ++i) {
      // The count of rows ahead of the first hit. The last row needs no look, and the loop has a fixed length.
      int64_t found = 0;
      bool searching = true;
      for (int64_t row = 0; row + 1 < item.kFewRows; ++row) {
        const A x = values[item.first + lesser(row, item.rows - 1) * item.width + item.column(0) + i];
        searching &= (x != wanted[i]) & (x == x);
        found += searching;
      }
      indices[item.number * item.width + item.column(0) + i] = found;
    }
    return;
  }
  constexpr int64_t kExactRows = 1 << 23;  // a float counts further exactly, with room for a vector's lanes
  int64_t begin = item.rows > 0 ? (item.rows - 1) / kExactRows * kExactRows : 0;
  for (bool last_part = true; begin >= 0; begin -= kExactRows, last_part = false) {
    const auto part = item.part(begin, lesser(item.rows - begin, kExactRows));
    Strips rows;
    part.template reduce<Min>(rows, [&part, &best, values](const Spot& spot) {
      const V x = part.load(values, spot);
      return where((x == best[spot.strip]) | (x != x), part.row_numbers(spot), V(kHighest<A>));
    });
    for (int64_t k = 0; k < item.strips(); ++k) {
      A found[V::size()];
      rows[k].store(found);
      int64_t* out = indices + item.number * item.width + item.column(k);
      if (begin == 0 && last_part && item.rows > 0) {  // the one part has every hit
        for (int64_t i = 0; i < item.useful_lanes(); ++i) out[i] = static_cast<int32_t>(found[i]);
        continue;
      }
      for (int64_t i = 0; i < item.useful_lanes(); ++i) {
        const bool here = found[i] != kHighest<A>;
        if (here || last_part) out[i] = here ? begin + static_cast<int64_t>(found[i]) : -1;
      }
    }
  }
}

template <class Op, class T>
void reduce_extreme(const Batch& batch, const T* values, T* out, int64_t* indices) {
  for_each_item<Widened<T>>(batch, indices ? 3 : 1, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips best;
    reduce_values<Op>(item, values, best);
    for (int64_t k = 0; k < item.strips(); ++k) item.write_result(out, k, best[k]);
    if constexpr (sizeof(A) > 1) {
      if (indices) find_first(item, values, best, indices);
    }
  });
}

template <class T>
void logsumexp(const Batch& batch, const T* values, T* out) {
  for_each_item<Widened<T>>(batch, 6, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips peak, sum;
    reduce_values<Max>(item, values, peak);
    sum_of_exp(item, values, peak, sum);
    for (int64_t k = 0; k < item.strips(); ++k) {
      item.write_result(out, k, where(peak[k].abs() == V(kHighest<A>), peak[k], sum[k].log() + peak[k]));
    }
  });
}

template <class I, class T>
C10_ALWAYS_INLINE void mean_of(const I& item, const T* values, typename I::Strips& mean) {
  reduce_values<Sum>(item, values, mean);
  for (int64_t k = 0; k < item.strips(); ++k) mean[k] /= typename I::V(static_cast<typename I::Scalar>(item.rows));
}

template <class I>
C10_ALWAYS_INLINE typename I::V degrees_of_freedom(const I& item, double correction) {
  return typename I::V(static_cast<typename I::Scalar>(std::max(item.rows - correction, 0.0)));
}

template <class T>
void variance(const Batch& batch, const T* values, double correction, T* out) {
  for_each_item<Widened<T>>(batch, 2, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips mean, sum;
    mean_of(item, values, mean);
    item.template reduce<Sum>(sum, [&item, &mean, values](const Spot& spot) {
      const V deviation = item.load(values, spot) - mean[spot.strip];
      return deviation * deviation;
    });
    for (int64_t k = 0; k < item.strips(); ++k)
      item.write_result(out, k, sum[k] / degrees_of_freedom(item, correction));
  });
}

template <class T>
void reduce_typed(Reduction reduction, const Batch& batch, double correction, void* output, int64_t* indices) {
  constexpr bool kExact = std::is_integral_v<T>;
  using A = std::conditional_t<kExact, int64_t, Widened<T>>;
  const T* values = static_cast<const T*>(batch.values);
  T* out = static_cast<T*>(output);
  auto* total = static_cast<std::conditional_t<kExact, int64_t, T>*>(output);
  if (reduction == Reduction::kMax) return reduce_extreme<Max>(batch, values, out, indices);
  if (reduction == Reduction::kMin) return reduce_extreme<Min>(batch, values, out, indices);
  if (reduction == Reduction::kProd) return reduce_plainly<Prod, A>(batch, values, total, false);
  if constexpr (!kExact) {
    if (reduction == Reduction::kLogSumExp) return logsumexp(batch, values, out);
    if (reduction == Reduction::kVar) return variance(batch, values, correction, out);
  }
  reduce_plainly<Sum, A>(batch, values, total, reduction == Reduction::kMean);
}

inline void multiply_complex(const Batch& batch, c10::complex<double>* out) {
  const auto* values = static_cast<const c10::complex<double>*>(batch.values);
  for_each_block(batch.offsets, batch.width, {256, 8, false}, [&](const Block& block) {
    for (int64_t item = block.first; item < block.last; ++item) {
      auto* result = out + item * batch.width + block.column;
      std::fill_n(result, block.columns, 1.0);
      for (int64_t row = batch.offsets[item]; row < batch.offsets[item + 1]; ++row) {
        for (int64_t i = 0; i < block.columns; ++i) result[i] *= values[row * batch.width + block.column + i];
      }
    }
  });
}

inline void reduce(Reduction reduction, const Batch& batch, double correction, void* out, int64_t* indices) {
  const auto typed = [&](auto zero) { reduce_typed<decltype(zero)>(reduction, batch, correction, out, indices); };
  if (batch.dtype == c10::kComplexDouble) return multiply_complex(batch, static_cast<c10::complex<double>*>(out));
  if (batch.dtype == c10::kLong) return typed(int64_t{});
  if (batch.dtype == c10::kByte) return typed(uint8_t{});
  with_float_type(batch.dtype, typed);
}

// Ties share the gradient evenly.
template <class I, class T>
void extreme_backward(const I& item, const T* values, typename I::Strips& best, typename I::Strips& grad, T* out) {
  RAGGED_ITEM_TYPES(item);
  const auto hits = [&item, &best, values](const Spot& spot) { return item.load(values, spot).eq(best[spot.strip]); };
  Strips ties;
  item.template reduce<Sum>(ties, hits);
  // No row equals an initial value that won, and none equals a nan, whose gradient is nan as in torch.
  for (int64_t k = 0; k < item.strips(); ++k)
    grad[k] /= where(best[k] == best[k], at::vec::maximum(ties[k], V(1)), ties[k]);
  item.write(out, [&grad, hits](const Spot& spot) { return hits(spot) * grad[spot.strip]; });
}

// The product of the other rows, without dividing by a zero.
template <class I, class T>
void prod_backward(const I& item, const T* values, typename I::Strips& grad, T* out) {
  RAGGED_ITEM_TYPES(item);
  const auto is_zero = [&item, values](const Spot& spot) { return item.load(values, spot).eq(V(0)); };
  const auto nonzero = [&item, values, is_zero](const Spot& spot) { return item.load(values, spot) + is_zero(spot); };
  Strips zeros, product;
  item.template reduce<Sum>(zeros, is_zero);
  item.template reduce<Prod>(product, nonzero);
  for (int64_t k = 0; k < item.strips(); ++k) product[k] *= grad[k];
  item.write(out, [&zeros, &product, is_zero, nonzero](const Spot& spot) {
    return product[spot.strip] / nonzero(spot) * zeros[spot.strip].eq(is_zero(spot));
  });
}

template <class T>
void reduce_backward_typed(Reduction reduction, const Batch& batch, double correction, const T* results, const T* grads,
                           T* out) {
  const T* values = static_cast<const T*>(batch.values);
  for_each_item<Widened<T>>(batch, 4, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips result, grad;
    for (int64_t k = 0; k < item.strips(); ++k) {
      result[k] = item.read_result(results, k);
      grad[k] = item.read_result(grads, k);
    }
    if (reduction == Reduction::kProd) {
      prod_backward(item, values, grad, out);
    } else if (reduction == Reduction::kLogSumExp) {
      item.write(out, [&item, &result, &grad, values](const Spot& spot) {
        const V shifted = item.load(values, spot) - result[spot.strip];
        return where(shifted == shifted, quick_exp(shifted), shifted) * grad[spot.strip];
      });
    } else if (reduction == Reduction::kVar) {
      Strips mean;
      mean_of(item, values, mean);
      for (int64_t k = 0; k < item.strips(); ++k) grad[k] *= V(2) / degrees_of_freedom(item, correction);
      item.write(out, [&item, &mean, &grad, values](const Spot& spot) {
        return (item.load(values, spot) - mean[spot.strip]) * grad[spot.strip];
      });
    } else {
      extreme_backward(item, values, result, grad, out);
    }
  });
}

inline void reduce_backward(Reduction reduction, const Batch& batch, double correction, const void* result,
                            const void* grad, void* out) {
  with_float_type(batch.dtype, [&](auto zero) {
    using T = decltype(zero);
    reduce_backward_typed(reduction, batch, correction, static_cast<const T*>(result), static_cast<const T*>(grad),
                          static_cast<T*>(out));
  });
}

}  // namespace ragged::cpu::CPU_CAPABILITY
