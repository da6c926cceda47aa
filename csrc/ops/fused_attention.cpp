// torch's variable-length attention kernels for CUDA. They run inside our operator, since the compiler mistakes their
// strides and arguments, and which of them serves a call depends on its sizes.
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "ops/attention_call.h"
#include "ops/items.h"

namespace ragged {
namespace {

constexpr int64_t kMaxItems = 65535;  // they are a dim of the grid
constexpr int64_t kTileRows = 128;

int64_t longest_of(const AttentionSide& side) {
  return side.max_length ? lesser(*side.max_length, side.offsets.total) : side.offsets.longest("attention");
}

// The queries or the keys, as those kernels take them. They trust their offsets, so they get a copy that stays inside.
struct FusedSide {
  FusedSide(const AttentionSide& given, int64_t its_longest, int64_t limit)
      : offsets(given.offsets.tensor.new_empty(given.offsets.items + 1, at::kInt)),
        total(given.offsets.total),
        longest(its_longest) {
    given.offsets.check_on_device({0, lesser(limit, longest)}, offsets.mutable_data_ptr<int32_t>());
  }

  Tensor offsets;
  int64_t total;
  int64_t longest;
};

// The kernels read 16 bytes at a time. Given heads with a stride of 0, the memory-efficient one may drop a causal mask.
Tensor aligned(const Tensor& rows) {
  const bool is_aligned = rows.stride(2) == 1 && rows.stride(1) != 0 && rows.stride(1) % 8 == 0 &&
                          rows.stride(0) % 8 == 0 && rows.size(0) * rows.stride(0) <= INT32_MAX &&
                          reinterpret_cast<uintptr_t>(rows.const_data_ptr()) % 16 == 0;
  return is_aligned ? rows : rows.clone(at::MemoryFormat::Contiguous);
}

// Their backward passes keep a float for each element of so many rows of queries an item.
bool workspace_fits(const AttentionCall& call, int64_t rows) {
  const double elements = 1.0 * call.queries.offsets.items * rows * call.query.size(1) * call.query.size(2);
  return elements <= greater(1 << 28, 16 * call.query.numel());
}

enum class Kernel { kNone, kFlash, kEfficient };

// It depends on nothing that can change between the two passes.
Kernel kernel_for(const AttentionCall& call) {
  const int capability = compute_capability(call.query.device());
  if (capability == 0 || call.mask || call.queries.offsets.items > kMaxItems) return Kernel::kNone;
  for (const Tensor* rows : {&call.query, &call.key, &call.value}) {
    // They index in 32 bits, and grouped heads may be repeated for them.
    const double span = 1.0 * rows->size(0) * call.query.size(1) * rows->size(2);
    if (rows->size(2) % 8 != 0 || rows->numel() == 0 || span > INT32_MAX / 4) return Kernel::kNone;
  }
  const auto dtype = call.query.scalar_type();
#ifndef _WIN32  // torch's builds for Windows lack flash attention
  // It aligns a window at the bottom right, which is the same only for equal lengths.
  const bool window_fits = call.self || (call.left < 0 && call.right < 0);
  const bool dropout_fits = call.dropout == 0 || (call.dropout < 1 && workspace_fits(call, kTileRows));
  const int64_t width = call.query.size(2), widest = capability == 80 || capability == 90 ? 256 : 192;
  if (capability >= 80 && call.query.itemsize() == 2 && width == call.value.size(2) && width <= widest &&
      call.scale > 0 && window_fits && dropout_fits)
    return Kernel::kFlash;
#endif
  // With offsets, its two passes do not draw the same dropout mask.
  const bool serves = dtype != at::kDouble && capability >= (dtype == at::kBFloat16 ? 80 : 50) && call.dropout == 0 &&
                      call.left < 0 && call.right <= 0;
  return serves ? Kernel::kEfficient : Kernel::kNone;
}

struct Fused {
  Fused(const AttentionCall& given, int64_t longest_queries)
      : call(given),
        shares_offsets(call.self && call.query.size(0) == call.key.size(0)),
        queries(call.queries, longest_queries,
                lesser(call.queries.limits.longest, shares_offsets ? call.keys.limits.longest : INT64_MAX)),
        keys(shares_offsets ? queries : FusedSide(call.keys, longest_of(call.keys), call.keys.limits.longest)),
        causal(call.left < 0 && call.right == 0),
        left(lesser(call.left, INT32_MAX / 4)),
        right(lesser(call.right, INT32_MAX / 4)) {}

  // The memory-efficient kernels take a batch of one, and no grouped heads.
  Tensor batched(const Tensor& rows) const {
    const int64_t group = call.query.size(1) / rows.size(1);
    return aligned(group == 1 ? rows : rows.repeat_interleave(group, 1)).unsqueeze(0);
  }

  // They may leave the rows of an item unwritten if it is empty on the other side.
  Tensor unbatched(const Tensor& batch, const FusedSide& own, const FusedSide& other, int64_t heads) const {
    Tensor rows = batch.squeeze(0);
    if (!call.self)
      rows.masked_fill_(per_row(call::spread(other.offsets.diff().eq(0), own.offsets, own.total), rows), 0);
    return (heads == rows.size(1) ? rows : rows.unflatten(1, {heads, -1}).sum(2)).contiguous();
  }

  // Of each query in their logsumexp, which is (items, heads, padded length).
  c10::List<std::optional<Tensor>> places() const {
    const Tensor items = at::arange(queries.offsets.numel() - 1, queries.offsets.options().dtype(at::kLong));
    return {call::spread(items, queries.offsets, queries.total), std::nullopt,
            call::positions(queries.offsets, queries.total)};
  }

  const AttentionCall& call;
  bool shares_offsets;
  FusedSide queries;
  FusedSide keys;
  bool causal;
  int64_t left;
  int64_t right;
};

// The backward pass reads the first of the two.
Tensor statistics_from(const Tensor& logsumexp) {
  return logsumexp.unsqueeze(2).expand({-1, -1, 2}).contiguous();
}

// The memory-efficient kernel pads its logsumexp and its workspace to the longest item, and its backward pass has one
// block for each item and head. Where that is too much or too few, the backward pass goes to buckets.
bool trains_efficiently(const AttentionCall& call, int64_t longest) {
  constexpr int64_t kEnoughBlocks = 128;
  const bool fills_device =
      longest <= 2 * kTileRows || call.queries.offsets.items * call.query.size(1) >= kEnoughBlocks;
  return fills_device && workspace_fits(call, longest + kTileRows);
}

}  // namespace

std::optional<AttentionResult> fused_attention(const AttentionCall& call) {
  const Kernel kernel = kernel_for(call);
  if (kernel == Kernel::kNone) return std::nullopt;
  const int64_t longest = longest_of(call.queries);
  const bool keeps_logsumexp = kernel == Kernel::kEfficient && call.trains && trains_efficiently(call, longest);
  const Fused f(call, longest);
  if (kernel == Kernel::kFlash) {
    // At a longest length of 1, it would take each item to have exactly one query.
    const auto [out, logsumexp, random_state, unused, debug] = at::_flash_attention_forward(
        aligned(call.query), aligned(call.key), aligned(call.value), f.queries.offsets, f.keys.offsets,
        greater(f.queries.longest, 2), f.keys.longest, call.dropout, f.causal, false, call.scale, f.left, f.right);
    return AttentionResult{out.contiguous(), statistics_from(logsumexp.t()), random_state.view(at::kLong)};
  }
  const auto results = at::_efficient_attention_forward(
      f.batched(call.query), f.batched(call.key), f.batched(call.value), std::nullopt, f.queries.offsets,
      f.keys.offsets, f.queries.longest, f.keys.longest, 0, f.causal, keeps_logsumexp, call.scale);
  const Tensor statistics = keeps_logsumexp
                                ? statistics_from(std::get<1>(results).index(f.places()))
                                : call.query.new_zeros({f.queries.total, call.query.size(1), 2}, at::kFloat);
  return AttentionResult{f.unbatched(std::get<0>(results), f.queries, f.keys, call.query.size(1)), statistics,
                         call.query.new_zeros({2}, at::kLong)};
}

std::optional<AttentionGradients> fused_attention_backward(const AttentionCall& call, const AttentionResult& result,
                                                           const Tensor& grad) {
  const Kernel kernel = kernel_for(call);
  if (kernel == Kernel::kNone) return std::nullopt;
  const int64_t longest = longest_of(call.queries);
  if (!(kernel == Kernel::kFlash ? workspace_fits(call, kTileRows) : trains_efficiently(call, longest)))
    return std::nullopt;
  const Fused f(call, longest);
  const Tensor logsumexp = result.statistics.select(2, 0), out = aligned(result.out.contiguous());
  if (kernel == Kernel::kFlash) {
    const Tensor state = result.random_state.view(at::kUInt64);
    const auto [query, key, value] = at::_flash_attention_backward(
        aligned(grad.contiguous()), aligned(call.query), aligned(call.key), aligned(call.value), out,
        logsumexp.t().contiguous(), f.queries.offsets, f.keys.offsets, greater(f.queries.longest, 2), f.keys.longest,
        call.dropout, f.causal, state, state.new_empty({}), call.scale, f.left, f.right);
    return {{query.contiguous(), key.contiguous(), value.contiguous(), {}}};
  }
  const int64_t items = f.queries.offsets.numel() - 1, heads = call.query.size(1), key_heads = call.key.size(1);
  Tensor padded = logsumexp.new_full({items, heads, divide_up(f.queries.longest, 32) * 32}, INFINITY);
  const Tensor no_seed = at::empty({}, at::kLong);
  // With the keys in one split: several would divide by the length of an empty item, and add in any order.
  const auto [query, key, value, bias] = at::_efficient_attention_backward(
      f.batched(grad.contiguous()), f.batched(call.query), f.batched(call.key), f.batched(call.value), std::nullopt,
      out.unsqueeze(0), f.queries.offsets, f.keys.offsets, f.queries.longest, f.keys.longest,
      padded.index_put_(f.places(), logsumexp), 0, no_seed, no_seed, f.causal, false, call.scale, /*num_splits_key=*/1);
  return {{f.unbatched(query, f.queries, f.keys, heads),
           f.unbatched(key, f.keys, f.queries, key_heads),
           f.unbatched(value, f.keys, f.queries, key_heads),
           {}}};
}

}  // namespace ragged
