// torch's variable-length attention kernels for CUDA.
#pragma once

#include "ops/operator.h"

namespace ragged {

// The arguments of the attention operator, checked. A side of the window that is open is -1.
struct AttentionCall {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Tensor& query_offsets;
  const Tensor& key_offsets;
  double dropout;
  double scale;
  int64_t left;
  int64_t right;
  std::optional<SymInt> max_query_length;
  std::optional<SymInt> max_key_length;
};

// Undefined if none of those kernels serves the call.
Tensor fused_attention(const AttentionCall& call);

}  // namespace ragged
