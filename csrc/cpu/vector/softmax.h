// softmax and log_softmax of each item, and their first derivatives.
#pragma once

#include "cpu/vector/item.h"

namespace ragged::cpu::CPU_CAPABILITY {

template <class T>
void softmax_typed(const Batch& batch, bool log, T* out) {
  const T* values = static_cast<const T*>(batch.values);
  for_each_item<Widened<T>>(batch, 10, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips peak, sum;
    reduce_values<Max>(item, values, peak);
    sum_of_exp(item, values, peak, sum);
    for (int64_t k = 0; k < item.strips(); ++k) sum[k] = log ? sum[k].log() : V(1) / sum[k];
    item.write(out, [&item, &peak, &sum, values, log](const Spot& spot) {
      const V shifted = item.load(values, spot) - peak[spot.strip];
      return log ? shifted - sum[spot.strip] : quick_exp(shifted) * sum[spot.strip];
    });
  });
}

template <class T>
void softmax_backward_typed(const Batch& batch, bool log, const T* grads, T* out) {
  const T* results = static_cast<const T*>(batch.values);
  for_each_item<Widened<T>>(batch, 4, [=](const auto& item) {
    RAGGED_ITEM_TYPES(item);
    Strips sum;
    if (log) {
      reduce_values<Sum>(item, grads, sum);
    } else {
      item.template reduce<Sum>(
          sum, [&item, results, grads](const Spot& spot) { return item.load(grads, spot) * item.load(results, spot); });
    }
    item.write(out, [&item, &sum, results, grads, log](const Spot& spot) {
      const V grad = item.load(grads, spot), result = item.load(results, spot);
      return log ? grad - where(result == result, quick_exp(result), result) * sum[spot.strip]
                 : result * (grad - sum[spot.strip]);
    });
  });
}

inline void softmax(const Batch& batch, bool log, void* out) {
  with_float_type(batch.dtype, [&](auto zero) { softmax_typed(batch, log, static_cast<decltype(zero)*>(out)); });
}

inline void softmax_backward(const Batch& batch, bool log, const void* grad, void* out) {
  with_float_type(batch.dtype, [&](auto zero) {
    using T = decltype(zero);
    softmax_backward_typed(batch, log, static_cast<const T*>(grad), static_cast<T*>(out));
  });
}

}  // namespace ragged::cpu::CPU_CAPABILITY
