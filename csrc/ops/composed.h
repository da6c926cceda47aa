// Reductions and their derivatives as compositions of other operators. They serve a GPU, and derivatives that are
// differentiated again. The CPU has fused kernels for the rest.
#pragma once

#include "ops/items.h"

namespace ragged::composed {

// In a wider dtype than the values'.
Tensor reduce(Reduction reduction, const CheckedBatch& batch, double correction);
// The first row of each item that holds `best`, or -1.
Tensor first_rows(const CheckedBatch& batch, const Tensor& best);
Tensor reduce_backward(Reduction reduction, const Tensor& grad, const Tensor& values, const Tensor& offsets,
                       const Tensor& result, double correction);

Tensor softmax(const Tensor& values, const Tensor& offsets, bool log);
Tensor softmax_backward(const Tensor& grad, const Tensor& result, const Tensor& offsets, bool log);

// Half types become float32.
Tensor widened(const Tensor& tensor);

}  // namespace ragged::composed
