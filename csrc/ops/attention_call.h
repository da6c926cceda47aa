// What the three ways to compute attention are given.
#pragma once

#include <array>

#include "core/attention.h"
#include "core/checks.h"

namespace ragged {

constexpr const char* kAttention = "attention";  // the name in messages

// The queries or the keys.
struct AttentionSide {
  CheckedOffsets offsets;
  std::optional<int64_t> max_length;
  Limits limits;  // which a GPU has yet to check
};

// Checked arguments. A side of the window that is open is -1.
struct AttentionCall {
  Tensor query;
  Tensor key;
  Tensor value;
  AttentionSide queries;
  AttentionSide keys;
  bool self;  // whether the offsets are the same
  std::optional<Tensor> mask;
  std::optional<Tensor> seed;
  double dropout;
  double scale;
  int64_t left;
  int64_t right;
  bool trains;  // whether a backward pass may follow
};

// `statistics` has two numbers for each query and head, and `random_state` two int64. They are for the backward pass.
struct AttentionResult {
  Tensor out;
  Tensor statistics;
  Tensor random_state;
};

// Of the query, key, value and mask. The last is undefined unless it is asked for.
using AttentionGradients = std::array<Tensor, 4>;

// Past `attention`, a mask has four dims, or else two: (heads, pairs), with each item's matrix in turn.
inline bool in_blocks(const Tensor& mask) {
  return mask.dim() == 2;
}

inline at::ScalarType wide_type(const Tensor& rows) {
  return rows.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// Describes the mask, the window and dropout to our kernels, and keeps alive what the description points to.
class WeightingOf {
 public:
  explicit WeightingOf(const AttentionCall& call);

  // For a tensor that is laid out as the mask is.
  Pairs pairs_of(const Tensor& tensor) const;

  Weighting described{};

 private:
  Offsets blocks_{};
  std::vector<Tensor> kept_;
};

// The CPU's kernel, which goes through each item by tiles.
AttentionResult tiled_attention(const AttentionCall& call);
AttentionGradients tiled_attention_backward(const AttentionCall& call, const AttentionResult& result,
                                            const Tensor& grad, bool for_mask);

// torch's variable-length kernels for CUDA. They give nothing if none of them serves the call.
std::optional<AttentionResult> fused_attention(const AttentionCall& call);
std::optional<AttentionGradients> fused_attention_backward(const AttentionCall& call, const AttentionResult& result,
                                                           const Tensor& grad);

// Matrix products on buckets, which serve any call. Without dropout, this backward pass can follow any forward pass.
AttentionResult bucketed_attention(const AttentionCall& call);
AttentionGradients bucketed_attention_backward(const AttentionCall& call, const Tensor& grad, bool for_mask);

}  // namespace ragged
