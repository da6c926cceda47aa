// Included ahead of each instruction set's pragma. Inline functions from these headers then have the baseline
// instructions in every file, so that the linker may keep any one copy.
#pragma once

#include <ATen/NumericUtils.h>
#include <ATen/cpu/vec/intrinsics.h>
#include <ATen/native/Math.h>
#include <c10/util/Load.h>
#include <c10/util/TypeCast.h>
#include <c10/util/irange.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <cmath>
#include <complex>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>
#include <tuple>
#include <vector>

#include "cpu/schedule.h"
#include "cpu/shares.h"

#if defined(__x86_64__) || defined(_M_X64)
#define RAGGED_X86
#endif

#define RAGGED_PRAGMA(text) _Pragma(#text)
#if defined(__GNUC__) && !defined(__clang__)
#define RAGGED_TARGET(features) RAGGED_PRAGMA(GCC target(features))
#else
#define RAGGED_TARGET(features)  // MSVC needs nothing, and _build.py gives clang these features as flags
#endif

namespace ragged::cpu {
namespace DEFAULT {
const VectorKernels& kernels();
}
namespace AVX2 {
const VectorKernels& kernels();
}
namespace AVX512 {
const VectorKernels& kernels();
}
}  // namespace ragged::cpu
