#define CPU_CAPABILITY AVX2
#include "cpu/vector/common.h"

#ifdef RAGGED_X86
#define CPU_CAPABILITY_AVX2
#ifndef __AVX__
#define __AVX__ 1  // sleef.h looks for it, and the pragma does not set it
#endif
RAGGED_TARGET("avx2,fma,f16c")
#include "cpu/vector/table.h"
#endif
