// Reading and writing elements whose dtype is known only at run time, so that one kernel serves several.
#pragma once

#include <cmath>
#include <limits>

#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {

template <class T, int kSize>
struct Array {
  T at[kSize];

  RAGGED_DEVICE T& operator[](int i) { return at[i]; }
  RAGGED_DEVICE const T& operator[](int i) const { return at[i]; }
};

// Neighbouring elements that one instruction loads or stores.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Packet : Array<T, kSize> {};

// Calls `body` with a value of the type in memory, among those that are computed as A.
template <class A, class Body>
RAGGED_DEVICE void with_stored_type(c10::ScalarType dtype, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == c10::ScalarType::BFloat16) return body(c10::BFloat16{});
    if (dtype == c10::ScalarType::Half) return body(c10::Half{});
  }
  if constexpr (std::is_same_v<A, float> || std::is_same_v<A, int64_t>) {
    if (dtype == c10::ScalarType::Byte) return body(uint8_t{});
  }
  body(A{});
}

// A contiguous tensor.
struct Elements {
  const void* data;
  c10::ScalarType dtype;

  // `count` packets, `step` elements apart. The others are zero. All loads are in flight together.
  template <class A, int kRows, int kColumns>
  RAGGED_DEVICE void read(int64_t first, int64_t step, int count, Array<Array<A, kColumns>, kRows>& out) const {
    with_stored_type<A>(dtype, [&](auto zero) {
      using T = decltype(zero);
      const T* source = static_cast<const T*>(data) + first;
      Packet<T, kColumns> packets[kRows] = {};
      RAGGED_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (row < count) packets[row] = load<Packet<T, kColumns>>(source + row * step);
      }
      RAGGED_UNROLL
      for (int i = 0; i < kRows * kColumns; ++i)
        out[i / kColumns][i % kColumns] = static_cast<A>(packets[i / kColumns][i % kColumns]);
    });
  }

  template <class A, int kRows, int kColumns>
  RAGGED_DEVICE void write(int64_t first, int64_t step, int count, const Array<Array<A, kColumns>, kRows>& rows) const {
    with_stored_type<A>(dtype, [&](auto zero) {
      using T = decltype(zero);
      T* target = static_cast<T*>(const_cast<void*>(data)) + first;
      RAGGED_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Packet<T, kColumns> packet;
        RAGGED_UNROLL
        for (int column = 0; column < kColumns; ++column) packet[column] = static_cast<T>(rows[row][column]);
        if (row < count) store(target + row * step, packet);
      }
    });
  }

  template <class A>
  RAGGED_DEVICE A get(int64_t place) const {
    Array<Array<A, 1>, 1> one;
    read(place, 0, 1, one);
    return one[0][0];
  }

  template <class A>
  RAGGED_DEVICE void set(int64_t place, A value) const {
    write(place, 0, 1, Array<Array<A, 1>, 1>{{{{value}}}});
  }
};

// Calls `body` with a value of the type in which a floating-point `dtype` is computed.
template <class Body>
void with_wide_float(c10::ScalarType dtype, const Body& body) {
  dtype == c10::kDouble ? body(double{}) : body(float{});
}

// Calls `body` with a value of a type of so many bytes.
template <class Body>
void with_word(int64_t bytes, const Body& body) {
  switch (bytes) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(Packet<uint64_t, 2>{});
  }
}

}  // namespace ragged::RAGGED_GRID
