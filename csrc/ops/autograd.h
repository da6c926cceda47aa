// Records derivatives as autograd nodes. torch::autograd::Function would shut out torch.func.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <functional>

#include "core/checks.h"

namespace ragged {

using Tensors = std::vector<Tensor>;

struct Backward {
  const Tensor& grad;
  const Tensors& saved;
  const std::vector<bool>& needs;  // for each input
};

// Gives a gradient for each input; an undefined one stands for zero.
using Derivative = std::function<Tensors(const Backward&)>;

// Whether `record` is due. Raises for forward-mode tangents, which would otherwise be dropped silently.
bool needs_history(at::TensorList inputs);

// Makes `output` a function of `inputs`. `saved` may hold undefined tensors and `output` itself. An output that is
// also the first input was changed in place.
void record(const char* name, at::TensorList inputs, const Tensor& output, at::TensorList saved, Derivative derivative);

}  // namespace ragged
