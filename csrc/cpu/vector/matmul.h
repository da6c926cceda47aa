// A matrix product for each item.
#pragma once

#include "cpu/vector/gemm.h"

namespace ragged::cpu::CPU_CAPABILITY {

template <class T>
void matmul_typed(const Products& products) {
  const Batch& batch = products.batch;
  const int64_t inner = batch.width, columns = products.columns;
  for_each_block(batch.offsets, 1, {1, divide_up(inner * columns, 2), false}, [&](const Block& block) {
    for (int64_t item = block.first; item < block.last; ++item) {
      const int64_t first = batch.offsets[item], rows = batch.offsets.length(item);
      if (rows > products.max_rows) continue;
      const Matrix<T> values{static_cast<const T*>(batch.values) + first * inner, inner, 1};
      const auto [item_stride, row_stride, column_stride] = products.other_strides;
      const Matrix<T> other{static_cast<const T*>(products.other), row_stride, column_stride};
      T* out = static_cast<T*>(products.out);
      if (products.transposed) {
        gemm(inner, rows, columns, values.transposed(), other.from(first, 0), out + item * inner * columns, columns,
             false);
      } else {
        gemm(rows, inner, columns, values, {other.data + item * item_stride, row_stride, column_stride},
             out + first * columns, columns, false);
      }
    }
  });
}

inline void matmul(const Products& products) {
  products.batch.dtype == c10::kFloat ? matmul_typed<float>(products) : matmul_typed<double>(products);
}

}  // namespace ragged::cpu::CPU_CAPABILITY
