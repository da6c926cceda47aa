// Scaled dot-product attention within each item.
#include <ATen/ops/randint.h>

#include <cmath>

#include "ops/attention_call.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

using MaybeSize = std::optional<SymInt>;

void check_arguments(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                     const Tensor& key_offsets, const MaybeTensor& mask, double dropout) {
  for (const auto& [name, rows] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}}) {
    check_plain(kAttention, name, *rows, 0);
    check_same_device(kAttention, "query", query, name, *rows);
    TORCH_CHECK(rows->dim() == 3, kAttention, ": ", name, " must be (rows, heads, width), but has shape ",
                rows->sym_sizes(), ".");
    TORCH_CHECK(is_kernel_float(rows->scalar_type()) && rows->dtype() == query.dtype(), kAttention,
                ": the inputs must have one floating-point dtype, but query is ", query.scalar_type(), " and ", name,
                " is ", rows->scalar_type(), ".");
  }
  TORCH_CHECK(
      expect_equal(key.sym_size(0), value.sym_size(0)) && key.sym_size(1) == value.sym_size(1) &&
          key.sym_size(2) == query.sym_size(2) && key.sym_size(1) > 0 && query.sym_size(1) % key.sym_size(1) == 0,
      kAttention, ": key must have the rows and heads of value, the width of query, and heads that divide its heads, ",
      "but the shapes are ", query.sym_sizes(), ", ", key.sym_sizes(), " and ", value.sym_sizes(), ".");
  check_plain(kAttention, "query_offsets", query_offsets, 1);
  check_plain(kAttention, "key_offsets", key_offsets, 1);
  check_same_device(kAttention, "query", query, "query_offsets", query_offsets);
  check_same_device(kAttention, "key", key, "key_offsets", key_offsets);
  const SymInt items = query_offsets.sym_size(0) - 1;
  TORCH_CHECK(expect_equal(items, key_offsets.sym_size(0) - 1), kAttention, ": there are ", items,
              " items of queries, but ", key_offsets.sym_size(0) - 1, " of keys.");
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, kAttention, ": dropout_p must be from 0 to 1, but is ", dropout, ".");
  if (!mask) return;
  check_plain(kAttention, "mask", *mask, 0);
  check_same_device(kAttention, "query", query, "mask", *mask);
  TORCH_CHECK(mask->scalar_type() == at::kBool || is_kernel_float(mask->scalar_type()), kAttention,
              ": mask must be bool or floating-point, but is ", mask->scalar_type(), ".");
  if (in_blocks(*mask)) {
    TORCH_CHECK(mask->sym_size(0) == 1 || mask->sym_size(0) == query.sym_size(1), kAttention,
                ": a mask in blocks must have 1 or ", query.sym_size(1), " heads, but has shape ", mask->sym_sizes(),
                ".");
    return;
  }
  TORCH_CHECK(mask->dim() == 4 && (mask->sym_size(0) == 1 || expect_equal(mask->sym_size(0), items)) &&
                  (mask->sym_size(1) == 1 || mask->sym_size(1) == query.sym_size(1)),
              kAttention, ": mask must broadcast to (", items, ", ", query.sym_size(1), ", T, S), but has shape ",
              mask->sym_sizes(), ".");
}

// `dim` is the side's dim of the mask.
AttentionSide checked_side(const Tensor& rows, const Tensor& offsets, const char* name, const MaybeTensor& mask,
                           int64_t dim, const MaybeSize& max_length, const char* max_name) {
  AttentionSide side{{kAttention, offsets, rows.size(0), name}, std::nullopt, {}};
  const auto limit_to = [&](int64_t longest, const char* limit_name) {
    side.offsets.check_lengths(kAttention, longest, limit_name, "");
    side.limits.longest = lesser(side.limits.longest, longest);
  };
  if (mask && !in_blocks(*mask) && mask->size(dim) != 1)
    limit_to(mask->size(dim), dim == 2 ? "mask.size(-2)" : "mask.size(-1)");
  if (max_length) limit_to(*(side.max_length = checked_size(kAttention, max_name, *max_length)), max_name);
  return side;
}

AttentionCall checked_call(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                           const Tensor& key_offsets, const MaybeTensor& mask, const MaybeTensor& seed, double dropout,
                           double scale, int64_t left, int64_t right, bool self, const MaybeSize& max_query_length,
                           const MaybeSize& max_key_length, bool trains) {
  check_arguments(query, key, value, query_offsets, key_offsets, mask, dropout);
  TORCH_CHECK_VALUE(std::isfinite(scale), kAttention, ": scale must be finite, but is ", scale, ".");
  return {query,
          key,
          value,
          checked_side(query, query_offsets, "query_offsets", mask, 2, max_query_length, "max_query_length"),
          checked_side(key, key_offsets, "key_offsets", mask, 3, max_key_length, "max_key_length"),
          self,
          mask,
          seed,
          dropout,
          scale,
          left,
          right,
          trains};
}

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

ThreeTensors forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                     const Tensor& key_offsets, const MaybeTensor& mask, const MaybeTensor& seed, double dropout,
                     double scale, int64_t left, int64_t right, bool self, MaybeSize max_query_length,
                     MaybeSize max_key_length, bool trains) {
  const AttentionCall call = checked_call(query, key, value, query_offsets, key_offsets, mask, seed, dropout, scale,
                                          left, right, self, max_query_length, max_key_length, trains);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto result = On(query.device())->attention.forward ? tiled_attention(call) : fused_attention(call);
  if (!result) result = bucketed_attention(call);
  return {result->out, result->statistics, result->random_state};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& out, const Tensor& statistics,
                                                    const Tensor& random_state, const Tensor& query, const Tensor& key,
                                                    const Tensor& value, const Tensor& query_offsets,
                                                    const Tensor& key_offsets, const MaybeTensor& mask,
                                                    const MaybeTensor& seed, double dropout, double scale, int64_t left,
                                                    int64_t right, bool self, MaybeSize max_query_length,
                                                    MaybeSize max_key_length, bool for_mask) {
  const AttentionCall call = checked_call(query, key, value, query_offsets, key_offsets, mask, seed, dropout, scale,
                                          left, right, self, max_query_length, max_key_length, /*trains=*/true);
  check_like(kAttention, "out", out, query, {query.size(0), query.size(1), value.size(2)});
  check_like(kAttention, "grad", grad, query, out.sym_sizes());
  check_like(kAttention, "statistics", statistics, query.new_empty({}, wide_type(query)),
             {query.size(0), query.size(1), 2});
  check_like(kAttention, "random_state", random_state, query.new_empty({}, at::kLong), {2});
  for_mask = for_mask && mask;
  const AttentionResult result{out, statistics, random_state};
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto grads = On(query.device())->attention.backward ? tiled_attention_backward(call, result, grad, for_mask)
                                                      : fused_attention_backward(call, result, grad);
  if (!grads) grads = bucketed_attention_backward(call, grad, for_mask);
  return {(*grads)[0], (*grads)[1], (*grads)[2], for_mask ? (*grads)[3] : query.new_empty({0})};
}

ThreeTensors forward_with_history(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& query_offsets, const Tensor& key_offsets, const MaybeTensor& mask,
                                  const MaybeTensor& seed, double dropout, double scale, int64_t left, int64_t right,
                                  bool self, MaybeSize max_query_length, MaybeSize max_key_length, bool trains) {
  const Tensor bias = mask.value_or(Tensor());
  const bool records = needs_history({query, key, value, bias});
  const auto [out, statistics, state] =
      Operator<forward>::below_autograd(query, key, value, query_offsets, key_offsets, mask, seed, dropout, scale, left,
                                        right, self, max_query_length, max_key_length, trains || records);
  if (!records) return {out, statistics, state};
  record("AttentionBackward", {query, key, value, bias}, out,
         {out, statistics, state, query, key, value, query_offsets, key_offsets, bias, seed.value_or(Tensor())},
         [=](const Backward& b) {
           const Tensors& s = b.saved;
           const auto [for_query, for_key, for_value, for_mask] = Operator<backward>::below_autograd(
               b.grad, s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], if_defined(s[8]), if_defined(s[9]), dropout,
               scale, left, right, self, max_query_length, max_key_length, b.needs[3]);
           const Tensors grads{for_query, for_key, for_value, for_mask}, sources{b.grad, s[3], s[4], s[5], s[8]};
           if (!needs_history(sources)) return grads;
           for (const Tensor& grad : grads) {
             record("AttentionDoubleBackward", sources, grad, {}, [](const Backward&) -> Tensors {
               TORCH_CHECK_NOT_IMPLEMENTED(false, "attention has no second derivative. Write it as ",
                                           "softmax(q @ k.transpose(-2, -1)) @ v, which has.");
             });
           }
           return grads;
         });
  return {out, statistics, state};
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                 const Tensor& key_offsets, const MaybeTensor& given_mask, double dropout, bool is_causal,
                 std::optional<double> given_scale, at::OptionalIntArrayRef window, MaybeSize max_query_length,
                 MaybeSize max_key_length, bool mask_in_blocks) {
  MaybeTensor mask = given_mask;
  TORCH_CHECK(!mask_in_blocks || (mask && mask->defined() && in_blocks(*mask)), kAttention,
              ": with mask_in_blocks, mask must have the shape (heads, pairs).");
  while (!mask_in_blocks && mask && mask->defined() && mask->dim() < 4) mask = mask->unsqueeze(0);
  check_arguments(query, key, value, query_offsets, key_offsets, mask, dropout);
  TORCH_CHECK_VALUE(!window || (window->size() == 2 && window->front() >= -1 && window->back() >= -1), kAttention,
                    ": window must be (left, right), each a number of rows or -1 for all, but is ", *window, ".");
  const int64_t left = window ? window->front() : -1, right = is_causal ? 0 : window ? window->back() : -1;
  const double scale =
      given_scale ? *given_scale : 1 / std::sqrt(greater(query.sym_size(2).guard_int(__FILE__, __LINE__), 1));
  const MaybeTensor seed =
      dropout > 0 ? MaybeTensor(at::randint(int64_t{1} << 62, {}, query.options().dtype(at::kLong))) : std::nullopt;
  return std::get<0>(Operator<forward>::call(query, key, value, query_offsets, key_offsets, mask, seed, dropout, scale,
                                             left, right, query_offsets.is_same(key_offsets), max_query_length,
                                             max_key_length, /*trains=*/false));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor? mask, Tensor? seed, "
      "float dropout_p, float scale, int left, int right, bool self, SymInt? max_query_length, SymInt? max_key_length";
  Operator<forward>::define(library,
                            ("_attention(" + shared + ", bool trains=False) -> (Tensor, Tensor, Tensor)").c_str(),
                            forward_with_history, {at::Tag::nondeterministic_seeded, kMayWait});
  Operator<backward>::define(library,
                             ("_attention_backward(Tensor grad, Tensor out, Tensor statistics, Tensor random_state, " +
                              shared + ", bool for_mask) -> (Tensor, Tensor, Tensor, Tensor)")
                                 .c_str(),
                             nullptr, {kMayWait});
  define_composite(library,
                   "attention(Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
                   "Tensor? mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None, "
                   "int[]? window=None, SymInt? max_query_length=None, SymInt? max_key_length=None, "
                   "bool mask_in_blocks=False) -> Tensor",
                   attention);
}

}  // namespace ragged
