// Scaled dot-product attention within each item.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "cpu/schedule.h"
#include "ops/blocks.h"
#include "ops/fused_attention.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

constexpr const char* op = "attention";
using MaybeSize = std::optional<SymInt>;

// Past `attention`, a mask has four dims, or else two: (heads, pairs), with each item's matrix in turn.
bool in_blocks(const Tensor& mask) {
  return mask.dim() == 2;
}

void check_arguments(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                     const Tensor& key_offsets, const MaybeTensor& mask, double dropout) {
  for (const auto& [name, rows] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}}) {
    check_plain(op, name, *rows, 0);
    check_same_device(op, "query", query, name, *rows);
    TORCH_CHECK(rows->dim() == 3, op, ": ", name, " must be (rows, heads, width), but has shape ", rows->sym_sizes(),
                ".");
    TORCH_CHECK(is_kernel_float(rows->scalar_type()) && rows->dtype() == query.dtype(), op,
                ": the inputs must have one floating-point dtype, but query is ", query.scalar_type(), " and ", name,
                " is ", rows->scalar_type(), ".");
  }
  TORCH_CHECK(expect_equal(key.sym_size(0), value.sym_size(0)) && key.sym_size(1) == value.sym_size(1) &&
                  key.sym_size(2) == query.sym_size(2) && key.sym_size(1) > 0 &&
                  query.sym_size(1) % key.sym_size(1) == 0,
              op, ": key must have the rows and heads of value, the width of query, and heads that divide its heads, ",
              "but the shapes are ", query.sym_sizes(), ", ", key.sym_sizes(), " and ", value.sym_sizes(), ".");
  check_plain(op, "query_offsets", query_offsets, 1);
  check_plain(op, "key_offsets", key_offsets, 1);
  check_same_device(op, "query", query, "query_offsets", query_offsets);
  check_same_device(op, "key", key, "key_offsets", key_offsets);
  const SymInt items = query_offsets.sym_size(0) - 1;
  TORCH_CHECK(expect_equal(items, key_offsets.sym_size(0) - 1), op, ": there are ", items, " items of queries, but ",
              key_offsets.sym_size(0) - 1, " of keys.");
  TORCH_CHECK_VALUE(dropout >= 0 && dropout <= 1, op, ": dropout_p must be from 0 to 1, but is ", dropout, ".");
  if (!mask) return;
  check_plain(op, "mask", *mask, 0);
  check_same_device(op, "query", query, "mask", *mask);
  TORCH_CHECK(mask->scalar_type() == at::kBool || is_kernel_float(mask->scalar_type()), op,
              ": mask must be bool or floating-point, but is ", mask->scalar_type(), ".");
  if (in_blocks(*mask)) {
    TORCH_CHECK(mask->sym_size(0) == 1 || mask->sym_size(0) == query.sym_size(1), op,
                ": a mask in blocks must have 1 or ", query.sym_size(1), " heads, but has shape ", mask->sym_sizes(),
                ".");
    return;
  }
  TORCH_CHECK(mask->dim() == 4 && (mask->sym_size(0) == 1 || expect_equal(mask->sym_size(0), items)) &&
                  (mask->sym_size(1) == 1 || mask->sym_size(1) == query.sym_size(1)),
              op, ": mask must broadcast to (", items, ", ", query.sym_size(1), ", T, S), but has shape ",
              mask->sym_sizes(), ".");
}

void check_covered(const CheckedOffsets& rows, int64_t limit, const char* limit_name) {
  rows.check_lengths(op, limit, limit_name, "");
  if (!checks_on_host(rows.tensor.device()) && limit < rows.total)
    at::_assert_async(rows.tensor.diff().le(limit).all(),
                      "device-side assert: an item exceeds the mask or the maximum");
}

AttentionCall checked_call(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                           const Tensor& key_offsets, const MaybeTensor& mask, double dropout, double scale,
                           int64_t left, int64_t right, bool self, const MaybeSize& max_query_length,
                           const MaybeSize& max_key_length) {
  check_arguments(query, key, value, query_offsets, key_offsets, mask, dropout);
  TORCH_CHECK_VALUE(std::isfinite(scale), op, ": scale must be finite, but is ", scale, ".");
  const auto check_side = [&](const CheckedOffsets& rows, int64_t dim, const char* size, const MaybeSize& limit,
                              const char* limit_name) -> std::optional<int64_t> {
    rows.check_on_device();
    if (mask && !in_blocks(*mask) && mask->size(dim) != 1) check_covered(rows, mask->size(dim), size);
    if (!limit) return std::nullopt;
    check_covered(rows, checked_size(op, limit_name, *limit), limit_name);
    return limit->expect_int();
  };
  const CheckedOffsets queries(op, query_offsets, query.size(0), "query_offsets");
  const CheckedOffsets keys(op, key_offsets, key.size(0), "key_offsets");
  return {query,
          key,
          value,
          queries.tensor,
          keys.tensor,
          self,
          dropout,
          scale,
          left,
          right,
          check_side(queries, 2, "mask.size(-2)", max_query_length, "max_query_length"),
          check_side(keys, 3, "mask.size(-1)", max_key_length, "max_key_length")};
}

at::ScalarType wide_type(const Tensor& rows) {
  return rows.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// For our kernels. Half types are widened first.
struct WidenedAttention : Attention {
  WidenedAttention(const AttentionCall& call, const MaybeTensor& bias, const MaybeTensor& seed) : Attention{} {
    queries = {IndexVector(op, "offsets", call.query_offsets), call.query_offsets.numel() - 1, call.query.size(0)};
    keys = {IndexVector(op, "offsets", call.key_offsets), queries.items, call.key.size(0)};
    heads = call.query.size(1), key_heads = call.key.size(1);
    width = call.query.size(2), value_width = call.value.size(2);
    dtype = wide_type(call.query);
    query = read(call.query), key = read(call.key), value = read(call.value);
    if (bias && in_blocks(*bias)) {
      const Tensor sizes = at::stack({call.query_offsets.diff(), call.key_offsets.diff()}, 1);
      const CheckedOffsets starts(op, block_offsets(op, sizes), bias->size(1), "the running sum of the items' pairs");
      starts.check_on_device();
      blocks = starts, kept.push_back(starts.tensor);
    }
    if (bias) mask = pairs_of(kept.emplace_back(bias->scalar_type() == at::kBool ? *bias : bias->to(dtype)));
    constexpr int64_t kOpen = int64_t{1} << 61;
    left = call.left < 0 ? kOpen : lesser(call.left, kOpen), right = call.right < 0 ? kOpen : lesser(call.right, kOpen);
    scale = call.scale;
    if (!seed) return;
    check_like(op, "seed", *seed, call.query.new_empty({}, at::kLong), {});
    const double p = call.dropout;
    dropout = {seed->const_data_ptr<int64_t>(), static_cast<uint32_t>(p * UINT32_MAX), p < 1 ? 1 / (1 - p) : 0};
  }

  Pairs pairs_of(const Tensor& given) const {
    const Tensor tensor = blocks.starts.data ? given.unsqueeze(-2).unsqueeze(-4) : given;
    Pairs pairs{const_cast<void*>(tensor.const_data_ptr()), tensor.scalar_type() == at::kBool, {}, {}, blocks, keys};
    for (int d = 0; d < 4; ++d) {
      pairs.sizes[d] = tensor.size(d - 4);
      pairs.strides[d] = tensor.size(d - 4) == 1 ? 0 : tensor.stride(d - 4);
    }
    return pairs;
  }

  Heads read(const Tensor& given) {
    const bool fits = given.scalar_type() == dtype && (given.stride(2) == 1 || given.size(2) == 1);
    const Tensor& rows = kept.emplace_back(fits ? given : dense_as(given, dtype));
    return {const_cast<void*>(rows.const_data_ptr()), rows.stride(0), rows.stride(1)};
  }

  Tensor fresh(const Tensor& like, int64_t row_width, Heads& target) {
    const Tensor rows = allocate(op, {like.size(0), like.size(1), row_width}, like.options().dtype(dtype));
    target = read(rows);
    return rows;
  }

  Offsets blocks{};
  Tensors kept;
};

using Triple = std::tuple<Tensor, Tensor, Tensor>;

Triple forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
               const Tensor& key_offsets, const MaybeTensor& mask, const MaybeTensor& seed, double dropout,
               double scale, int64_t left, int64_t right, bool self, MaybeSize max_query_length,
               MaybeSize max_key_length) {
  const AttentionCall call = checked_call(query, key, value, query_offsets, key_offsets, mask, dropout, scale, left,
                                          right, self, max_query_length, max_key_length);
  if (const auto fused = mask ? std::nullopt : fused_attention(call))
    return {fused->out, fused->statistics, fused->random_state};
  WidenedAttention a(call, mask, seed);
  const Tensor out = a.fresh(query, a.value_width, a.out), statistics = a.fresh(query, 2, a.statistics);
  if (statistics.numel() > 0) On(query.device())->attention.forward(a);
  return {dense_as(out, query.scalar_type()), statistics, query.new_zeros({2}, at::kLong)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& out, const Tensor& statistics,
                                                    const Tensor& random_state, const Tensor& query, const Tensor& key,
                                                    const Tensor& value, const Tensor& query_offsets,
                                                    const Tensor& key_offsets, const MaybeTensor& mask,
                                                    const MaybeTensor& seed, double dropout, double scale, int64_t left,
                                                    int64_t right, bool self, MaybeSize max_query_length,
                                                    MaybeSize max_key_length, bool for_mask) {
  const AttentionCall call = checked_call(query, key, value, query_offsets, key_offsets, mask, dropout, scale, left,
                                          right, self, max_query_length, max_key_length);
  check_like(op, "out", out, query, {query.size(0), query.size(1), value.size(2)});
  check_like(op, "grad", grad, query, out.sym_sizes());
  check_like(op, "statistics", statistics, query.new_empty({}, wide_type(query)), {query.size(0), query.size(1), 2});
  check_like(op, "random_state", random_state, query.new_empty({}, at::kLong), {2});
  Tensor mask_grad = query.new_empty({0});
  if (const auto fused = mask ? std::nullopt : fused_attention_backward(call, {out, statistics, random_state}, grad))
    return {(*fused)[0], (*fused)[1], (*fused)[2], mask_grad};

  WidenedAttention a(call, mask, seed);
  a.out = a.read(out), a.statistics = a.read(statistics);
  AttentionGrads grads{};
  grads.out = a.read(grad);
  const Tensor query_grad = a.fresh(query, a.width, grads.query), key_grad = a.fresh(key, a.width, grads.key);
  const Tensor value_grad = a.fresh(value, a.value_width, grads.value);
  if (for_mask && mask) {
    const int64_t matrices = in_blocks(*mask) ? a.queries.items * mask->size(0) : mask->size(0) * mask->size(1);
    const int64_t sharers = a.queries.items * a.heads / greater(matrices, 1);
    const bool shared = checks_on_host(query.device()) && (sharers > 1 || (!in_blocks(*mask) && mask->size(2) == 1));
    grads.copies = shared ? clamp(sharers, 1, cpu::thread_count()) : 0;
    mask_grad = allocate(op, shape_of({greater(grads.copies, 1)}, *mask, 0), statistics.options()).zero_();
    grads.mask = a.pairs_of(mask_grad);
  }
  On(query.device())->attention.backward(a, grads);
  if (for_mask && mask) mask_grad = mask_grad.sum(0).to(mask->scalar_type());
  const auto dtype = query.scalar_type();
  return {dense_as(query_grad, dtype), dense_as(key_grad, dtype), dense_as(value_grad, dtype), mask_grad};
}

Triple forward_with_history(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& query_offsets,
                            const Tensor& key_offsets, const MaybeTensor& mask, const MaybeTensor& seed, double dropout,
                            double scale, int64_t left, int64_t right, bool self, MaybeSize max_query_length,
                            MaybeSize max_key_length) {
  const auto [out, statistics, state] =
      Operator<forward>::below_autograd(query, key, value, query_offsets, key_offsets, mask, seed, dropout, scale, left,
                                        right, self, max_query_length, max_key_length);
  const Tensor bias = mask.value_or(Tensor());
  if (!needs_history({query, key, value, bias})) return {out, statistics, state};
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
  TORCH_CHECK(!mask_in_blocks || (mask && mask->defined() && in_blocks(*mask)), op,
              ": with mask_in_blocks, mask must have the shape (heads, pairs).");
  while (!mask_in_blocks && mask && mask->defined() && mask->dim() < 4) mask = mask->unsqueeze(0);
  check_arguments(query, key, value, query_offsets, key_offsets, mask, dropout);
  TORCH_CHECK_VALUE(!window || (window->size() == 2 && window->front() >= -1 && window->back() >= -1), op,
                    ": window must be (left, right), each a number of rows or -1 for all, but is ", *window, ".");
  const int64_t left = window ? window->front() : -1, right = is_causal ? 0 : window ? window->back() : -1;
  const double scale =
      given_scale ? *given_scale : 1 / std::sqrt(greater(query.sym_size(2).guard_int(__FILE__, __LINE__), 1));
  const MaybeTensor seed =
      dropout > 0 ? MaybeTensor(at::randint(int64_t{1} << 62, {}, query.options().dtype(at::kLong))) : std::nullopt;
  return std::get<0>(Operator<forward>::call(query, key, value, query_offsets, key_offsets, mask, seed, dropout, scale,
                                             left, right, query_offsets.is_same(key_offsets), max_query_length,
                                             max_key_length));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor? mask, Tensor? seed, "
      "float dropout_p, float scale, int left, int right, bool self, SymInt? max_query_length, SymInt? max_key_length";
  Operator<forward>::define(library, ("_attention(" + shared + ") -> (Tensor, Tensor, Tensor)").c_str(),
                            forward_with_history, /*random=*/true);
  Operator<backward>::define(
      library, ("_attention_backward(Tensor grad, Tensor out, Tensor statistics, Tensor random_state, " + shared +
                ", bool for_mask) -> (Tensor, Tensor, Tensor, Tensor)")
                   .c_str());
  define_composite(library,
                   "attention(Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
                   "Tensor? mask=None, float dropout_p=0.0, bool is_causal=False, float? scale=None, "
                   "int[]? window=None, SymInt? max_query_length=None, SymInt? max_key_length=None, "
                   "bool mask_in_blocks=False) -> Tensor",
                   attention);
}

}  // namespace ragged
