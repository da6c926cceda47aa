#define CPU_CAPABILITY AVX512
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include "cpu/vector/common.h"

#ifdef RAGGED_X86
#define CPU_CAPABILITY_AVX512
#ifndef __AVX512F__
#define __AVX512F__ 1  // sleef.h looks for it, and the pragma does not set it
#endif
RAGGED_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,f16c")
#include "cpu/vector/table.h"
#endif
