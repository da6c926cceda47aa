// The stored entries of a sparse tensor, as kernels on the host and on a GPU see them.
#pragma once

#include <c10/core/ScalarType.h>

#include <type_traits>

#include "core/portable.h"

namespace ragged {

// One sparse dim. An entry's key is the sum of index * weight over the dims.
struct Axis {
  Indices indices;
  int64_t size;
  int64_t weight;
};

struct Entries {
  int64_t count;
  Offsets rows;  // the compressed dim; its `starts` are null in COO
  int64_t row_weight;
  int64_t dims;
  Axis axes[kMaxDims];
};

// out[entry, j] = values[entry, j] * table[key(entry) + j * table_stride], or just the table's element without values.
struct Gather {
  const void* table;
  int64_t table_stride;
  const void* values;
  int64_t width;
  void* out;
  c10::ScalarType dtype;
};

// These return false for bad indices on the CPU. A GPU asserts.
struct SparseKernels {
  bool (*keys)(const Entries& entries, int64_t* keys);
  bool (*gather)(const Entries& entries, const Gather& gather);
  // Copies the indices of each axis to a row of `out`, which has their type.
  bool (*copy_indices)(const Entries& entries, void* out);
  // partners[i] = the position of a[i] in b, or -1. Both must increase strictly.
  bool (*match)(const int64_t* a, int64_t a_count, const int64_t* b, int64_t b_count, int64_t* partners);
};

template <class T>
RAGGED_INLINE T product(T a, T b) {
  if constexpr (std::is_same_v<T, bool>) {
    return a && b;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(a) * b);
  } else if constexpr (std::is_same_v<T, c10::complex<c10::Half>>) {
    const auto wide = c10::complex<float>(a.real(), a.imag()) * c10::complex<float>(b.real(), b.imag());
    return T(wide.real(), wide.imag());
  } else {
    return a * b;
  }
}

// Calls `body` with a value of the type that multiplies `dtype`. Integers wrap, so their width alone matters.
template <class Body>
void with_product_type(c10::ScalarType dtype, const Body& body) {
  using c10::ScalarType;
  switch (dtype) {
    case ScalarType::Bool:
      return body(bool{});
    case ScalarType::Byte:
    case ScalarType::Char:
      return body(uint8_t{});
    case ScalarType::Short:
    case ScalarType::UInt16:
      return body(uint16_t{});
    case ScalarType::Int:
    case ScalarType::UInt32:
      return body(uint32_t{});
    case ScalarType::Long:
    case ScalarType::UInt64:
      return body(uint64_t{});
    case ScalarType::Half:
      return body(c10::Half{});
    case ScalarType::BFloat16:
      return body(c10::BFloat16{});
    case ScalarType::Float:
      return body(float{});
    case ScalarType::Double:
      return body(double{});
    case ScalarType::ComplexHalf:
      return body(c10::complex<c10::Half>{});
    case ScalarType::ComplexFloat:
      return body(c10::complex<float>{});
    case ScalarType::ComplexDouble:
      return body(c10::complex<double>{});
    case ScalarType::Float8_e5m2:
      return body(c10::Float8_e5m2{});
    case ScalarType::Float8_e4m3fn:
      return body(c10::Float8_e4m3fn{});
    default:
      TORCH_CHECK(false, "sparse_mul: dtype ", dtype, " has no multiplication.");
  }
}

}  // namespace ragged
