// The kernels of the instruction set that CPU_CAPABILITY names.
#pragma once

#include "cpu/vector/attention.h"
#include "cpu/vector/cumsum.h"
#include "cpu/vector/matmul.h"
#include "cpu/vector/reduce.h"
#include "cpu/vector/softmax.h"
#include "cpu/vector/sort.h"
#include "cpu/vector/sparse.h"

namespace ragged::cpu::CPU_CAPABILITY {

const VectorKernels& kernels() {
  static const VectorKernels table{{reduce, reduce_backward, softmax, softmax_backward, cumsum, sort, gather_elements,
                                    scatter_add, place_items, matmul, matmul_blocks, nullptr},
                                   {keys, gather, copy_indices, match},
                                   {attention, attention_backward, nullptr}};
  return table;
}

}  // namespace ragged::cpu::CPU_CAPABILITY
