#include "cpu/kernels.h"

#include <ATen/Parallel.h>

namespace ragged::cpu {

void in_parallel(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  if (count < 2 * grain) return body(0, count);
  at::parallel_for(0, count, grain, body);
}

const Kernels& kernels() {
  static const Kernels table{copy_kernels(), vector_kernels().sparse, vector_kernels().items,
                             vector_kernels().attention};
  return table;
}

}  // namespace ragged::cpu
