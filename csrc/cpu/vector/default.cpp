#define CPU_CAPABILITY DEFAULT
#include <ATen/Version.h>

#include "cpu/vector/common.h"
#include "cpu/vector/table.h"

namespace ragged::cpu {

const VectorKernels& vector_kernels() {
#ifdef RAGGED_X86
  static const std::string capability = at::get_cpu_capability();
  static const VectorKernels& chosen = capability == "AVX512" ? AVX512::kernels()
                                       : capability == "AVX2" ? AVX2::kernels()
                                                              : DEFAULT::kernels();
  return chosen;
#else
  return DEFAULT::kernels();
#endif
}

}  // namespace ragged::cpu
