#include "ops/fused_attention.h"

#include <ATen/Context.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include "ops/items.h"

namespace ragged {
namespace {

constexpr int64_t kMaxItems = 65535;  // they are a dim of the grid

bool holds(const c10::SymBool& condition) {
  return condition.guard_or_false(__FILE__, __LINE__);
}

bool may_hold(const c10::SymBool& condition) {
  return condition.guard_or_true(__FILE__, __LINE__);
}

// One side of the attention, as those kernels take it.
struct Side {
  // The kernels trust their offsets, so these are rebuilt from checked lengths.
  Side(const Tensor& rows, const Tensor& given, const std::optional<SymInt>& limit)
      : lengths(call::lengths("attention", given, rows.sym_size(0))),
        offsets(call::offsets(lengths).to(at::kInt)),
        longest(limit ? *limit : lengths.max().item().toSymInt()) {
    if (limit) at::_assert_async(lengths.le(*limit).all(), "device-side assert: an item exceeds the maximum length");
  }

  Tensor lengths;
  Tensor offsets;
  SymInt longest;
};

// The kernels read 16 bytes at a time.
Tensor aligned(const Tensor& rows) {
  const auto whole = [](const SymInt& elements) { return holds((elements % 8).sym_eq(0)); };
  const bool fits = holds(rows.sym_stride(2).sym_eq(1)) && whole(rows.sym_stride(1)) && whole(rows.sym_stride(0)) &&
                    whole(rows.sym_storage_offset());
  return fits ? rows : rows.clone(at::MemoryFormat::Contiguous);
}

bool flash_serves(const AttentionCall& call, int capability) {
#ifdef _WIN32
  return false;  // torch's builds for Windows lack it
#endif
  // It aligns a window at the bottom right, which is the same only for equal lengths.
  const bool aligned_alike = (call.left < 0 && call.right < 0) || call.query_offsets.is_same(call.key_offsets);
  const SymInt width = call.query.sym_size(2);
  return at::globalContext().userEnabledFlashSDP() && capability >= 80 && call.query.itemsize() == 2 && aligned_alike &&
         width == call.value.sym_size(2) && width <= (capability == 80 || capability == 90 ? 256 : 192) &&
         call.dropout < 1;
}

// With offsets, its two passes do not draw the same dropout mask, and its derivative leaves out the window.
bool efficient_serves(const AttentionCall& call, int capability) {
  const auto dtype = call.query.scalar_type();
  return at::globalContext().userEnabledMemEfficientSDP() && capability >= (dtype == at::kBFloat16 ? 80 : 50) &&
         dtype != at::kDouble && call.dropout == 0 && call.left < 0 && call.right <= 0;
}

Tensor efficient(const AttentionCall& call, const Side& queries, const Side& keys) {
  // For an item that is empty on the other side, the kernels may leave rows or their gradients unwritten.
  const auto guarded = [&](const Tensor& rows, const Side& own, const Side& other) {
    if (&own == &other) return rows;
    return rows.masked_fill(per_row(call::spread(other.lengths.eq(0), own.offsets, rows.sym_size(0)), rows), 0);
  };
  const auto for_each_head = [&](const Tensor& rows) {
    const SymInt group = call.query.sym_size(1) / rows.sym_size(1);
    return aligned(guarded(group == 1 ? rows : rows.repeat_interleave_symint(group, 1), keys, queries)).unsqueeze(0);
  };
  const auto results = at::_efficient_attention_forward_symint(
      aligned(guarded(call.query, queries, keys)).unsqueeze(0), for_each_head(call.key), for_each_head(call.value),
      std::nullopt, queries.offsets, keys.offsets, queries.longest, keys.longest, 0,
      /*top-left causal=*/call.right == 0,
      /*compute_log_sumexp=*/true, call.scale);
  return guarded(std::get<0>(results).squeeze(0), queries, keys);
}

}  // namespace

Tensor fused_attention(const AttentionCall& call) {
  const int capability = compute_capability(call.query.device());
  if (capability == 0 || !may_hold(call.query_offsets.sym_size(0).sym_le(kMaxItems + 1))) return {};
  for (const Tensor* rows : {&call.query, &call.key, &call.value}) {
    const SymInt count = rows->sym_numel();
    if (rows->sym_size(2) % 8 != 0 || !may_hold(count.sym_gt(0)) || !may_hold(count.sym_le(INT32_MAX / 4))) return {};
  }
  const bool flash = flash_serves(call, capability);
  if (!flash && !efficient_serves(call, capability)) return {};

  const Side queries(call.query, call.query_offsets, call.max_query_length);
  std::optional<Side> others;
  if (call.query_offsets.is_same(call.key_offsets)) {
    TORCH_CHECK(expect_equal(call.query.sym_size(0), call.key.sym_size(0)), "attention: query has ",
                call.query.sym_size(0), " rows and key ", call.key.sym_size(0), ", but they have the same offsets.");
  } else {
    others.emplace(call.key, call.key_offsets, call.max_key_length);
  }
  const Side& keys = others ? *others : queries;
  if (!flash) return efficient(call, queries, keys);
  // At a longest length of 1, it would take each item to have exactly one query.
  return std::get<0>(at::_flash_attention_forward_symint(
      aligned(call.query), aligned(call.key), aligned(call.value), queries.offsets, keys.offsets,
      queries.longest.max(2), keys.longest, call.dropout, call.left < 0 && call.right == 0, /*return_debug_mask=*/false,
      call.scale, SymInt(lesser(call.left, INT32_MAX)), SymInt(lesser(call.right, INT32_MAX))));
}

}  // namespace ragged
