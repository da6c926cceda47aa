// torch's variable-length attention kernels for CUDA. They run inside our operator, since the compiler mistakes their
// strides and arguments, and which of them serves a call depends on its sizes.
#pragma once

#include "core/checks.h"

namespace ragged {

// Checked arguments. A side of the window that is open is -1.
struct AttentionCall {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor query_offsets;
  Tensor key_offsets;
  bool self;  // whether the offsets are the same
  double dropout;
  double scale;
  int64_t left;
  int64_t right;
  std::optional<int64_t> max_query_length;
  std::optional<int64_t> max_key_length;
};

// `statistics` is as for our kernels, and `random_state` holds two int64.
struct AttentionResult {
  Tensor out;
  Tensor statistics;
  Tensor random_state;
};

// These give nothing if none of the kernels serves the call. Without dropout, our backward pass can follow theirs.
std::optional<AttentionResult> fused_attention(const AttentionCall& call);
std::optional<std::array<Tensor, 3>> fused_attention_backward(const AttentionCall& call, const AttentionResult& result,
                                                              const Tensor& grad);

}  // namespace ragged
