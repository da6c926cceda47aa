// A small tensor of sizes on a GPU may carry its values on the host, so that reading them does not wait for the GPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace ragged {

// `values` must not be changed afterwards. The copy goes along with detach() and into the backward pass, and lapses
// when `tensor` is changed in place.
void set_host_copy(const at::Tensor& tensor, const at::Tensor& values);

// Undefined if there is none.
at::Tensor host_copy(const at::Tensor& tensor);

// Contiguous. Costs a GPU a sync if there is no host copy.
at::Tensor read_on_host(const char* op, const at::Tensor& tensor);

}  // namespace ragged
