// Derivatives as compositions of other operators, so that they can be differentiated again.
#pragma once

#include "ops/items.h"

namespace ragged::composed {

Tensor reduce_backward(Reduction reduction, const Tensor& grad, const Tensor& values, const Tensor& offsets,
                       const Tensor& result, double correction);
Tensor softmax_backward(const Tensor& grad, const Tensor& result, const Tensor& offsets, bool log);

// Half types become float32.
Tensor widened(const Tensor& tensor);

}  // namespace ragged::composed
