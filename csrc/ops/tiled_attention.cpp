// Calls the CPU's attention kernel. It computes in float or double, so half types are widened first.
#include "cpu/schedule.h"
#include "ops/attention_call.h"
#include "ops/items.h"

namespace ragged {
namespace {

struct WidenedAttention : Attention {
  explicit WidenedAttention(const AttentionCall& call) : Attention{}, weighting(call) {
    static_cast<Weighting&>(*this) = weighting.described;
    key_heads = call.key.size(1);
    width = call.query.size(2), value_width = call.value.size(2);
    dtype = wide_type(call.query);
    query = read(call.query), key = read(call.key), value = read(call.value);
  }

  Heads read(const Tensor& given) {
    const bool fits = given.scalar_type() == dtype && (given.stride(2) == 1 || given.size(2) == 1);
    const Tensor& rows = kept.emplace_back(fits ? given : dense_as(given, dtype));
    return {const_cast<void*>(rows.const_data_ptr()), rows.stride(0), rows.stride(1)};
  }

  Tensor fresh(const Tensor& like, int64_t row_width, Heads& target) {
    const Tensor rows = allocate(kAttention, {like.size(0), like.size(1), row_width}, like.options().dtype(dtype));
    target = read(rows);
    return rows;
  }

  WeightingOf weighting;
  std::vector<Tensor> kept;
};

}  // namespace

AttentionResult tiled_attention(const AttentionCall& call) {
  const Tensor& query = call.query;
  WidenedAttention a(call);
  const Tensor out = a.fresh(query, a.value_width, a.out), statistics = a.fresh(query, 2, a.statistics);
  if (statistics.numel() > 0) On(query.device())->attention.forward(a);
  return {dense_as(out, query.scalar_type()), statistics, query.new_zeros({2}, at::kLong)};
}

AttentionGradients tiled_attention_backward(const AttentionCall& call, const AttentionResult& result,
                                            const Tensor& grad, bool for_mask) {
  WidenedAttention a(call);
  a.out = a.read(result.out), a.statistics = a.read(result.statistics);
  AttentionGrads grads{};
  grads.out = a.read(grad);
  const Tensor query_grad = a.fresh(call.query, a.width, grads.query), key_grad = a.fresh(call.key, a.width, grads.key);
  const Tensor value_grad = a.fresh(call.value, a.value_width, grads.value);
  Tensor mask_grad;
  if (for_mask) {
    const Tensor& mask = *call.mask;
    const int64_t matrices = in_blocks(mask) ? a.queries.items * mask.size(0) : mask.size(0) * mask.size(1);
    const int64_t sharers = a.queries.items * a.heads / greater(matrices, 1);
    const bool shared = sharers > 1 || (!in_blocks(mask) && mask.size(2) == 1);
    grads.copies = shared ? clamp(sharers, 1, cpu::thread_count()) : 0;
    mask_grad =
        allocate(kAttention, shape_of({greater(grads.copies, 1)}, mask, 0), result.statistics.options()).zero_();
    grads.mask = a.weighting.pairs_of(mask_grad);
  }
  On(call.query.device())->attention.backward(a, grads);
  if (for_mask) mask_grad = mask_grad.sum(0).to(call.mask->scalar_type());
  const auto dtype = call.query.scalar_type();
  return {dense_as(query_grad, dtype), dense_as(key_grad, dtype), dense_as(value_grad, dtype), mask_grad};
}

}  // namespace ragged
