// The parts of the CPU's kernel table, and how they split work.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/kernels.h"

namespace ragged::cpu {

// Those that are built for each instruction set.
struct VectorKernels {
  ItemKernels items;
  SparseKernels sparse;
  AttentionKernels attention;
};

const VectorKernels& vector_kernels();
CopyKernels copy_kernels();
bool gather_elements(const Batch& batch, const Lookup& lookup, void* out);
bool scatter_add(const Batch& batch, const Lookup& lookup, void* out);
bool place_items(const Batch& batch, Indices firsts, int64_t total, void* out);

// Calls `body(begin, end)` on one share of [0, count) per thread, of at least `grain` each.
void in_parallel(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace ragged::cpu
