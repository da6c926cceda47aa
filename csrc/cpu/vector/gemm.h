// A matrix product for matrices so small that a call to BLAS would cost more than the arithmetic.
#pragma once

#include "cpu/vector/lanes.h"

namespace ragged::cpu::CPU_CAPABILITY {

template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;

  const T& operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Writes the transpose of `rows` rows of `width` elements. Its rows are filled up to whole vectors with zeros.
template <class T>
RAGGED_FLATTEN void transpose_rows(const T* from, int64_t stride, int64_t rows, int64_t width, T* to,
                                   int64_t to_stride) {
  using V = Vectorized<T>;
  constexpr int kLanes = V::size();
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int64_t count = lesser(kLanes, rows - row);
    int64_t d = 0;
    for (T square[kLanes * kLanes]; d + kLanes <= width; d += kLanes) {
      const T* source = from + row * stride + d;
      for (int i = 0; count < kLanes && i < kLanes; ++i)
        (i < count ? V::loadu(source + i * stride) : V(0)).store(square + i * kLanes);
      at::vec::transpose_mxn<T, kLanes, kLanes>(count < kLanes ? square : source, count < kLanes ? kLanes : stride,
                                                to + d * to_stride + row, to_stride);
    }
    for (; d < width; ++d) {
      for (int i = 0; i < kLanes; ++i) to[d * to_stride + row + i] = i < count ? from[(row + i) * stride + d] : T(0);
    }
  }
}

// A tile of the result stays in registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = sizeof(Vectorized<float>) == 64 ? 4 : 2;

// c (+)= a @ b for kRows rows. The rows of b are contiguous, and hold kVectors vectors even if `columns` are fewer.
template <int kRows, int kVectors, class T>
RAGGED_FLATTEN void multiply_tile(int64_t inner, int64_t columns, const Matrix<T>& a, const Matrix<T>& b, T* c,
                                  int64_t c_stride, bool add) {
  using V = Vectorized<T>;
  V sums[kRows][kVectors];
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) sums[i][j] = V(0);
  }
  for (int64_t k = 0; k < inner; ++k) {
    V row[kVectors];
    for (int j = 0; j < kVectors; ++j) row[j] = V::loadu(b.data + k * b.row_stride + j * V::size());
    for (int i = 0; i < kRows; ++i) {
      const V factor(a(i, k));
      for (int j = 0; j < kVectors; ++j) sums[i][j] = at::vec::fmadd(factor, row[j], sums[i][j]);
    }
  }
  const bool whole = columns == kVectors * V::size();
  T spill[kRows][kVectors * V::size()];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      T* to = whole ? c + i * c_stride + j * V::size() : spill[i] + j * V::size();
      (whole && add ? sums[i][j] + V::loadu(to) : sums[i][j]).store(to);
    }
  }
  for (int i = 0; i < kRows && !whole; ++i) {
    for (int64_t j = 0; j < columns; ++j) c[i * c_stride + j] = add ? c[i * c_stride + j] + spill[i][j] : spill[i][j];
  }
}

template <int kVectors, class T>
void multiply_panel(int64_t rows, int64_t inner, int64_t columns, const Matrix<T>& a, const Matrix<T>& b, T* c,
                    int64_t c_stride, bool add) {
  static constexpr std::array kTiles{multiply_tile<1, kVectors, T>, multiply_tile<2, kVectors, T>,
                                     multiply_tile<3, kVectors, T>, multiply_tile<4, kVectors, T>,
                                     multiply_tile<5, kVectors, T>, multiply_tile<6, kVectors, T>};
  for (int64_t row = 0; row < rows; row += kTileRows) {
    kTiles[lesser(rows - row, kTileRows) - 1](inner, columns, a.from(row, 0), b, c + row * c_stride, c_stride, add);
  }
}

// c (+)= a @ b, with the shapes (rows, inner) and (inner, columns).
template <class T>
void gemm(int64_t rows, int64_t inner, int64_t columns, const Matrix<T>& a, const Matrix<T>& b, T* c, int64_t c_stride,
          bool add) {
  constexpr int64_t kLanes = Vectorized<T>::size(), kPanel = kTileVectors * kLanes, kDepth = 256;
  constexpr int64_t kFarApart = 8 << 10;  // a panel spread over more elements would not stay in the first cache
  alignas(64) T packed[kDepth * kPanel];
  for (int64_t k = 0; rows > 0 && (k == 0 || k < inner); k += kDepth) {
    const int64_t depth = lesser(kDepth, inner - k);
    for (int64_t column = 0, count; column < columns; column += count) {
      const int64_t left = columns - column, span = left > kPanel - kLanes ? kPanel
                                                    : left > kLanes        ? 2 * kLanes
                                                                           : kLanes;
      count = lesser(span, left);
      Matrix<T> panel = b.from(k, column);
      if (panel.column_stride != 1 && panel.row_stride == 1) {
        transpose_rows(panel.data, panel.column_stride, count, depth, packed, span);
        panel = {packed, span, 1};
      } else if (panel.column_stride != 1 || count < span) {
        if (count < span) std::fill_n(packed, depth * span, T(0));
        for (int64_t j = 0; j < count; ++j) {
          for (int64_t i = 0; i < depth; ++i) packed[i * span + j] = panel(i, j);
        }
        panel = {packed, span, 1};
      } else if (rows > 4 * kTileRows && panel.row_stride * depth > kFarApart) {
        for (int64_t i = 0; i < depth; ++i) {
          for (int64_t j = 0; j < span; j += kLanes) Vectorized<T>::loadu(&panel(i, j)).store(packed + i * span + j);
        }
        panel = {packed, span, 1};
      }
      const auto multiply = span == kPanel   ? multiply_panel<kTileVectors, T>
                            : span == kLanes ? multiply_panel<1, T>
                                             : multiply_panel<2, T>;
      multiply(rows, depth, count, a.from(0, k), panel, c + column, c_stride, add || k > 0);
    }
  }
}

}  // namespace ragged::cpu::CPU_CAPABILITY
