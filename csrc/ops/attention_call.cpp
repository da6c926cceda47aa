#include "ops/attention_call.h"

#include <ATen/TensorOperators.h>

#include "ops/items.h"

namespace ragged {
namespace {

// An expanded tensor stays so.
Tensor converted(const Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return tensor;
  Tensor stored = tensor;
  for (int64_t d = 0; d < tensor.dim(); ++d) stored = tensor.stride(d) == 0 ? stored.slice(d, 0, 1) : stored;
  return stored.to(dtype).expand(tensor.sizes());
}

}  // namespace

WeightingOf::WeightingOf(const AttentionCall& call) {
  Weighting& w = described;
  w.queries = call.queries.offsets, w.keys = call.keys.offsets;
  w.heads = call.query.size(1);
  if (call.mask && in_blocks(*call.mask)) {
    const Tensor pairs = call.queries.offsets.tensor.diff().to(at::kLong) * call.keys.offsets.tensor.diff();
    const CheckedOffsets starts(kAttention, call::offsets(pairs), call.mask->size(1),
                                "the running sum of the items' pairs");
    starts.check_on_device();
    blocks_ = starts, kept_.push_back(starts.tensor);
  }
  if (call.mask) {
    // The kernel for buckets also reads the half types.
    const auto dtype = call.mask->scalar_type();
    const bool is_read =
        dtype == at::kBool || (dtype == call.query.scalar_type() && On(call.query.device())->attention.weigh);
    w.mask = pairs_of(kept_.emplace_back(is_read ? *call.mask : converted(*call.mask, wide_type(call.query))));
  }
  constexpr int64_t kOpen = int64_t{1} << 61;
  w.left = call.left < 0 ? kOpen : lesser(call.left, kOpen);
  w.right = call.right < 0 ? kOpen : lesser(call.right, kOpen);
  w.scale = call.scale;
  if (!call.seed) return;
  check_like(kAttention, "seed", *call.seed, call.query.new_empty({}, at::kLong), {});
  const double p = call.dropout;
  w.dropout = {call.seed->const_data_ptr<int64_t>(), static_cast<uint32_t>(p * UINT32_MAX), p < 1 ? 1 / (1 - p) : 0};
}

Pairs WeightingOf::pairs_of(const Tensor& given) const {
  const Tensor tensor = blocks_.starts.data ? given.unsqueeze(-2).unsqueeze(-4) : given;
  Pairs pairs{const_cast<void*>(tensor.const_data_ptr()), tensor.scalar_type(), {}, {}, blocks_, described.keys};
  for (int d = 0; d < 4; ++d) {
    pairs.sizes[d] = tensor.size(d - 4);
    pairs.strides[d] = tensor.size(d - 4) == 1 ? 0 : tensor.stride(d - 4);
  }
  return pairs;
}

}  // namespace ragged
