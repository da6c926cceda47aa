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

template <class T>
void matmul_blocks_typed(const BlockProducts& p) {
  constexpr int64_t kPieceRows = 96;
  const auto cost = [&](int64_t item) {
    return (p.sizes[3 * item] + 4.0) * (p.sizes[3 * item + 1] + 4.0) * (p.sizes[3 * item + 2] + 8.0);
  };
  for_each_share(p.out_offsets.items, p.heads, cost, {}, [&](const Share& share, int64_t) {
    for (int64_t head = share.head; head < share.end_head; ++head) {
      for (int64_t item = share.first; item < share.last; ++item) {
        const int64_t rows = p.sizes[3 * item], inner = p.sizes[3 * item + 1], columns = p.sizes[3 * item + 2];
        const auto matrix = [&](const Matrices& of, int64_t height, int64_t width) {
          const T* data = static_cast<const T*>(of.data) + head * of.offsets.total + of.offsets[item];
          return of.transposed ? Matrix<T>{data, 1, height} : Matrix<T>{data, width, 1};
        };
        T* out = static_cast<T*>(p.out) + head * p.out_offsets.total + p.out_offsets[item];
        for (int64_t row = 0; row < rows && columns > 0; row += kPieceRows) {
          if (!share.owns(row / kPieceRows)) continue;
          gemm(lesser(kPieceRows, rows - row), inner, columns, matrix(p.a, rows, inner).from(row, 0),
               matrix(p.b, inner, columns), out + row * columns, columns, false);
        }
      }
    }
  });
}

inline void matmul_blocks(const BlockProducts& products) {
  products.dtype == c10::kFloat ? matmul_blocks_typed<float>(products) : matmul_blocks_typed<double>(products);
}

inline void matmul(const Products& products) {
  products.batch.dtype == c10::kFloat ? matmul_typed<float>(products) : matmul_typed<double>(products);
}

}  // namespace ragged::cpu::CPU_CAPABILITY
