// The running sum within each item. The compiler vectorises it along a row.
#pragma once

#include "cpu/vector/common.h"

namespace ragged::cpu::CPU_CAPABILITY {

// Adds `rows` rows, `step` elements apart, to `sums`. With kWrite, each partial sum goes to `out`.
template <bool kWrite, class T, class A>
C10_ALWAYS_INLINE void scan_rows(const T* __restrict values, T* __restrict out, int64_t rows, int64_t step,
                                 int64_t columns, A* __restrict sums) {
  if (columns == 1) {
    A sum = *sums;
    for (int64_t row = 0; row < rows; ++row) {
      sum += values[row * step];
      if (kWrite) out[row * step] = static_cast<T>(sum);
    }
    *sums = sum;
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) {
      sums[i] += values[row * step + i];
      if (kWrite) out[row * step + i] = static_cast<T>(sums[i]);
    }
  }
}

template <class T, class A>
void cumsum_typed(const Batch& batch, bool reverse, T* output) {
  constexpr int64_t kColumns = 2048;
  const int64_t step = reverse ? -batch.width : batch.width;
  for_each_block(batch.offsets, batch.width, {kColumns, batch.width == 1 ? 8 : 2, true}, [&](const Block block) {
    const Offsets offsets = batch.offsets;
    for (int64_t item = block.first; item < block.last; ++item) {
      const int64_t begin = offsets.starts[item], rows = offsets.starts[item + 1] - begin;
      const int64_t first = (reverse ? begin + greater(rows - 1, 0) : begin) * batch.width + block.column;
      const T* values = static_cast<const T*>(batch.values) + first;
      T* out = output + first;
      if (!block.shared) {
        A sums[kColumns];
        sums[0] = 0;
        if (block.columns > 1) std::fill_n(sums, block.columns, 0);
        scan_rows<true>(values, out, rows, step, block.columns, sums);
        continue;
      }
      // First the sum of each chunk, then each chunk again, from the sum of those before it.
      const int64_t chunk = divide_up(greater(rows, 1), thread_count()), chunks = divide_up(rows, chunk);
      const int64_t pitch = block.columns + 16;  // keeps the threads' sums on cache lines of their own
      std::vector<A> carries((chunks + 1) * pitch);
      const auto pass = [&](auto write) {
        in_parallel(chunks, 1, [&](int64_t from, int64_t to) {
          for (int64_t i = from; i < to; ++i) {
            scan_rows<decltype(write)::value>(values + i * chunk * step, out + i * chunk * step,
                                              lesser(chunk, rows - i * chunk), step, block.columns,
                                              &carries[(i + !write) * pitch]);
          }
        });
      };
      pass(std::false_type{});
      for (size_t i = pitch; i < carries.size(); ++i) carries[i] += carries[i - pitch];
      pass(std::true_type{});
    }
  });
}

inline void cumsum(const Batch& batch, bool reverse, void* out) {
  if (batch.dtype == c10::kFloat) return cumsum_typed<float, double>(batch, reverse, static_cast<float*>(out));
  if (batch.dtype == c10::kDouble) return cumsum_typed<double, double>(batch, reverse, static_cast<double*>(out));
  cumsum_typed<int64_t, uint64_t>(batch, reverse, static_cast<int64_t*>(out));
}

}  // namespace ragged::cpu::CPU_CAPABILITY
