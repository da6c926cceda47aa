// Vectors of the type that a dtype computes in, and the operations that reduce them.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include "cpu/vector/common.h"

#if defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
#define RAGGED_FLATTEN __attribute__((flatten))
#else
#define RAGGED_FLATTEN
#endif

namespace ragged::cpu::CPU_CAPABILITY {

using at::vec::Vectorized;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;

template <class T>
using Widened = std::conditional_t<kIsHalf<T>, float, T>;

template <class A, class T>
C10_ALWAYS_INLINE Vectorized<A> load_as(const T* data) {
  if constexpr (std::is_same_v<A, T>) {
    return Vectorized<A>::loadu(data);
  } else if constexpr (kIsHalf<T>) {
    Vectorized<float> lanes;
    at::vec::load_to_float(data, lanes);
    return lanes;
  } else {
    A lanes[Vectorized<A>::size()];
    for (int i = 0; i < Vectorized<A>::size(); ++i) lanes[i] = data[i];
    return Vectorized<A>::loadu(lanes);
  }
}

template <class A, class T>
C10_ALWAYS_INLINE void store_as(T* data, const Vectorized<A>& lanes) {
  if constexpr (std::is_same_v<A, T>) {
    lanes.store(data);
  } else if constexpr (kIsHalf<T>) {
    T twice[Vectorized<T>::size()];
    at::vec::convert_from_float<T>(lanes, lanes).store(twice);
    std::memcpy(static_cast<void*>(data), twice, Vectorized<A>::size() * sizeof(T));
  } else {
    A wide[Vectorized<A>::size()];
    lanes.store(wide);
    for (int i = 0; i < Vectorized<A>::size(); ++i) data[i] = static_cast<T>(wide[i]);
  }
}

C10_ALWAYS_INLINE void prefetch([[maybe_unused]] uintptr_t address) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
}

// For the end of a tensor, where a whole vector does not fit.
template <class A, class T>
C10_NOINLINE Vectorized<A> load_part(const T* data, int64_t count) {
  T lanes[Vectorized<A>::size()] = {};
  std::copy_n(data, count, lanes);
  return load_as<A>(lanes);
}

template <class A, class T>
C10_NOINLINE void store_part(T* data, Vectorized<A> lanes, int64_t count) {
  T narrow[Vectorized<A>::size()];
  store_as(narrow, lanes);
  std::copy_n(narrow, count, data);
}

template <class A>
C10_ALWAYS_INLINE Vectorized<A> where(const Vectorized<A>& mask, const Vectorized<A>& yes, const Vectorized<A>& no) {
  return Vectorized<A>::blendv(no, yes, mask);
}

// Gives 0 for -inf. It may lose a nan, so callers carry that themselves.
template <class A>
C10_ALWAYS_INLINE Vectorized<A> quick_exp(const Vectorized<A>& x) {
  return x.exp_u20();
}

template <class A>
constexpr A kHighest =
    std::numeric_limits<A>::has_infinity ? std::numeric_limits<A>::infinity() : std::numeric_limits<A>::max();
template <class A>
constexpr A kLowest = std::numeric_limits<A>::has_infinity ? -kHighest<A> : std::numeric_limits<A>::lowest();

struct Sum {
  template <class A>
  static constexpr A kIdentity = 0;
  template <class V>
  static C10_ALWAYS_INLINE V combine(const V& a, const V& b) {
    return a + b;
  }
};

struct Prod {
  template <class A>
  static constexpr A kIdentity = 1;
  template <class V>
  static C10_ALWAYS_INLINE V combine(const V& a, const V& b) {
    return a * b;
  }
};

// A nan wins in these two.
struct Max {
  template <class A>
  static constexpr A kIdentity = kLowest<A>;
  template <class V>
  static C10_ALWAYS_INLINE V combine(const V& a, const V& b) {
    if constexpr (std::is_arithmetic_v<V>) {
      return a > b || a != a ? a : b;
    } else {
      return at::vec::maximum(a, b);
    }
  }
};

struct Min {
  template <class A>
  static constexpr A kIdentity = kHighest<A>;
  template <class V>
  static C10_ALWAYS_INLINE V combine(const V& a, const V& b) {
    if constexpr (std::is_arithmetic_v<V>) {
      return a < b || a != a ? a : b;
    } else {
      return at::vec::minimum(a, b);
    }
  }
};

// The reduction of all lanes, in each lane.
template <class Op, class A>
C10_ALWAYS_INLINE Vectorized<A> across_lanes(Vectorized<A> lanes) {
  using V = Vectorized<A>;
  if constexpr (std::is_same_v<A, float>) {
    return V(at::vec::vec_reduce_all<float>([](const V& a, const V& b) { return Op::combine(a, b); }, lanes));
  } else {
    // Integers wrap, as they do in a vector.
    constexpr bool kArithmetic = std::is_same_v<Op, Sum> || std::is_same_v<Op, Prod>;
    using Scalar = std::conditional_t<kArithmetic && std::is_same_v<A, int64_t>, uint64_t, A>;
    A each[V::size()];
    lanes.store(each);
    Scalar result = each[0];
    for (int i = 1; i < V::size(); ++i) result = Op::template combine<Scalar>(result, each[i]);
    return V(static_cast<A>(result));
  }
}

// Calls `body` with a value of the floating-point type `dtype`.
template <class Body>
void with_float_type(c10::ScalarType dtype, const Body& body) {
  switch (dtype) {
    case c10::kHalf:
      return body(c10::Half{});
    case c10::kBFloat16:
      return body(c10::BFloat16{});
    case c10::kFloat:
      return body(float{});
    default:
      return body(double{});
  }
}

}  // namespace ragged::cpu::CPU_CAPABILITY
