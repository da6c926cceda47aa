// Attention as torch's batched matrix products on buckets, with one kernel of ours between them. The backward pass
// computes the scores again. They are made a piece at a time, so their memory is bounded however long an item is.
#include "core/host_copy.h"
#include "ops/attention_call.h"
#include "ops/buckets.h"

namespace ragged {
namespace {

enum Side { kQueries, kKeys };

// A run of items, of queries or of keys.
struct Span {
  int64_t first, count;
};

// The scores of some items of a bucket.
struct Piece {
  Span items, queries, keys;
};

// A piece's rows of a bucket's (items, heads, rows, width), as matrices. Heads that share keys make one matrix.
Tensor matrices(const Tensor& part, Span items, Span rows, int64_t key_heads) {
  const Tensor cut = part.narrow(0, items.first, items.count).narrow(2, rows.first, rows.count);
  return cut.reshape({items.count * key_heads, part.size(1) / key_heads * rows.count, part.size(3)});
}

// Sets a piece's rows to a @ b, or adds that to them.
void put_product(const Tensor& part, Span items, Span rows, const Tensor& a, const Tensor& b, bool adds = false) {
  const Tensor target = part.narrow(0, items.first, items.count).narrow(2, rows.first, rows.count);
  const std::array<int64_t, 3> shape{a.size(0), a.size(1), b.size(2)};
  if (!adds && target.is_contiguous()) return multiply_into(target.view(shape), a, b);
  const Tensor product = target.new_empty(shape);
  multiply_into(product, a, b);
  adds ? target.add_(product.view_as(target)) : target.copy_(product.view_as(target));
}

Buckets buckets_of(const AttentionCall& call) {
  std::vector<Extents> sizes;
  const CheckedOffsets &queries = call.queries.offsets, &keys = call.keys.offsets;
  if (call.queries.max_length && call.keys.max_length && is_capturing(call.query.device())) {
    // A CUDA graph must serve any lengths up to the maximum.
    sizes.assign(queries.items,
                 {lesser(*call.queries.max_length, queries.total), lesser(*call.keys.max_length, keys.total), 1});
  } else {
    read_lengths(kAttention, queries, kQueries, sizes);
    if (!call.self) read_lengths(kAttention, keys, kKeys, sizes);
    for (size_t item = 0; call.self && item < sizes.size(); ++item) sizes[item][kKeys] = sizes[item][kQueries];
  }
  // Scores and rows are each moved about three times, but a bucket takes about three calls.
  const int64_t row = (call.query.size(2) + call.value.size(2)) * call.query.element_size();
  const Operand of_queries{kQueries, kQueries, call.query.size(1) * row}, of_keys{kKeys, kKeys, call.key.size(1) * row};
  return {sizes, {of_queries, of_keys}, 4 * call.query.size(1), call.query.device()};
}

struct Bucketed {
  explicit Bucketed(const AttentionCall& given)
      : call(checked(given)),
        weighting(call),
        buckets(buckets_of(call)),
        heads(call.query.size(1)),
        key_heads(call.key.size(1)),
        query(pad(kQueries, call.query)),
        key(pad(kKeys, call.key)),
        value(pad(kKeys, call.value)) {}

  static const AttentionCall& checked(const AttentionCall& call) {
    call.queries.offsets.check_on_device(call.queries.limits);
    call.keys.offsets.check_on_device(call.keys.limits);
    return call;
  }

  const Offsets& offsets(Side side) const { return side == kQueries ? call.queries.offsets : call.keys.offsets; }
  int64_t lines(Side side) const { return side == kQueries ? heads : key_heads; }
  Tensor pad(Side side, const Tensor& rows) const { return buckets.pad(side, rows.transpose(0, 1), offsets(side)); }
  Tensor unpad(Side side, const Tensor& padded) const {
    return buckets.unpad(side, padded, offsets(side), lines(side), /*by_row=*/true);
  }
  Tensor part(Side side, const Tensor& padded, const Bucket& bucket) const {
    return buckets.part(side, padded, bucket, lines(side));
  }

  // Whole items if one fits, and else runs of queries with the keys in their window. None if there are no scores.
  std::vector<Piece> pieces(const Bucket& bucket) const {
    const int64_t most_scores = call.query.is_cuda() ? 1 << 26 : 1 << 16;
    const int64_t queries = bucket.sizes[kQueries], keys = bucket.sizes[kKeys];
    const int64_t left = weighting.described.left, right = weighting.described.right;
    if (queries == 0 || keys == 0 || heads == 0) return {};
    std::vector<Piece> result;
    if (const int64_t items = most_scores / heads / queries / keys; items > 0) {
      for (int64_t first = 0; first < bucket.count; first += items)
        result.push_back({{first, lesser(items, bucket.count - first)}, {0, queries}, {0, keys}});
      return result;
    }
    int64_t rows = int64_t{1} << 13;
    while (rows > 1 && heads * rows * lesser(keys, rows + left + right) > most_scores) rows /= 2;
    for (int64_t item = 0; item < bucket.count; ++item) {
      for (int64_t first = 0; first < queries; first += rows) {
        const int64_t begin = clamp(first - left, 0, keys - 1) / 8 * 8, end = divide_up(first + rows + right, 8) * 8;
        result.push_back({{item, 1}, {first, lesser(rows, queries - first)}, {begin, lesser(end, keys) - begin}});
      }
    }
    return result;
  }

  // a @ b.mT, in the wide type.
  Tensor products(const Tensor& a, const Tensor& b) const {
    const Tensor out = a.new_empty({a.size(0), a.size(1), b.size(1)}, wide_type(a));
    multiply_into(out, a, b.mT());
    return out;
  }

  // Half types need new memory for what is made from `wide`.
  Tensor narrow_like(const Tensor& wide) const {
    return wide.dtype() == query.dtype() ? wide : query.new_empty(wide.sizes());
  }

  Scores describe(const Bucket& bucket, const Piece& piece, const Tensor& products, const Tensor& weights) const {
    Scores scores{};
    static_cast<Weighting&>(scores) = weighting.described;
    scores.items = order.const_data_ptr<int64_t>() + bucket.first + piece.items.first;
    scores.count = piece.items.count;
    scores.first_query = piece.queries.first, scores.rows = piece.queries.count;
    scores.first_key = piece.keys.first, scores.columns = piece.keys.count;
    scores.dtype = query.scalar_type();
    scores.products = products.const_data_ptr();
    scores.weights = weights.mutable_data_ptr();
    return scores;
  }

  // Adds a piece's gradient of the scores to that of a mask of four dims, in a fixed order.
  void add_mask_grad(Tensor target, const Bucket& bucket, const Piece& piece, const Tensor& slopes) const {
    Tensor grad = slopes.view({piece.items.count, heads, piece.queries.count, piece.keys.count});
    for (const auto& [dim, span] : {std::pair{2, piece.queries}, {3, piece.keys}}) {
      if (call.mask->size(dim) == 1) continue;
      target = target.slice(dim, span.first, span.first + span.count);
      grad = grad.narrow(dim, 0, target.size(dim));
    }
    std::vector<int64_t> shared;
    for (int64_t dim = 0; dim < 4; ++dim) {
      if (call.mask->size(dim) == 1) shared.push_back(dim);
    }
    if (!shared.empty()) grad = grad.sum(shared, /*keepdim=*/true);
    const Tensor items = order.narrow(0, bucket.first + piece.items.first, piece.items.count);
    call.mask->size(0) == 1 ? target.add_(grad) : target.index_add_(0, items, grad);
  }

  const AttentionCall& call;
  const WeightingOf weighting;
  const Buckets buckets;
  const int64_t heads, key_heads;
  const Tensor query, key, value, order = buckets.order();
};

}  // namespace

AttentionResult bucketed_attention(const AttentionCall& call) {
  const Bucketed a(call);
  const Tensor out = a.buckets.allocate(kQueries, a.heads, call.value.size(2), call.query.options());
  for (const Bucket& bucket : a.buckets) {
    const Tensor query = a.part(kQueries, a.query, bucket), result = a.part(kQueries, out, bucket);
    const Tensor key = a.part(kKeys, a.key, bucket), value = a.part(kKeys, a.value, bucket);
    const std::vector<Piece> pieces = a.pieces(bucket);
    if (pieces.empty()) result.zero_();
    for (const Piece& p : pieces) {
      const Tensor products =
          a.products(matrices(query, p.items, p.queries, a.key_heads), matrices(key, p.items, p.keys, a.key_heads));
      const Tensor weights = a.narrow_like(products);
      On(out.device())->attention.weigh(a.describe(bucket, p, products, weights));
      put_product(result, p.items, p.queries, weights, matrices(value, p.items, p.keys, a.key_heads));
    }
  }
  return {a.unpad(kQueries, out), out.new_zeros({call.query.size(0), a.heads, 2}, wide_type(out)),
          out.new_zeros({2}, at::kLong)};
}

AttentionGradients bucketed_attention_backward(const AttentionCall& call, const Tensor& out_grad, bool for_mask) {
  const Bucketed a(call);
  const auto wide = wide_type(call.query);
  const Tensor padded_grad = a.pad(kQueries, out_grad), query_grad = a.query.new_empty(a.query.sizes());
  const Tensor key_grad = a.key.new_empty(a.key.sizes()), value_grad = a.value.new_empty(a.value.sizes());
  const bool for_blocks = for_mask && in_blocks(*call.mask);
  Tensor mask_grad;
  if (for_blocks) mask_grad = out_grad.new_zeros({a.heads, call.mask->size(1)}, wide);
  if (for_mask && !for_blocks) mask_grad = out_grad.new_zeros(call.mask->sizes(), wide);

  for (const Bucket& bucket : a.buckets) {
    const Tensor query = a.part(kQueries, a.query, bucket), grad = a.part(kQueries, padded_grad, bucket);
    const Tensor key = a.part(kKeys, a.key, bucket), value = a.part(kKeys, a.value, bucket);
    const Tensor of_query = a.part(kQueries, query_grad, bucket);
    const Tensor of_key = a.part(kKeys, key_grad, bucket), of_value = a.part(kKeys, value_grad, bucket);
    const std::vector<Piece> pieces = a.pieces(bucket);
    if (pieces.empty()) of_query.zero_();
    // Where pieces share keys, their gradients add up in the wide type.
    const bool adds = pieces.empty() || pieces[0].queries.count < bucket.sizes[kQueries] ||
                      pieces[0].keys.count < bucket.sizes[kKeys];
    const Tensor key_sum = adds ? key.new_zeros(key.sizes(), wide) : of_key;
    const Tensor value_sum = adds ? value.new_zeros(value.sizes(), wide) : of_value;
    for (const Piece& p : pieces) {
      const Tensor q = matrices(query, p.items, p.queries, a.key_heads),
                   g = matrices(grad, p.items, p.queries, a.key_heads);
      const Tensor k = matrices(key, p.items, p.keys, a.key_heads), v = matrices(value, p.items, p.keys, a.key_heads);
      const Tensor products = a.products(q, k), grads = a.products(g, v);
      const Tensor weights = a.narrow_like(products), slopes = a.narrow_like(grads);
      const Tensor for_bias = for_mask && !for_blocks ? grads.new_empty(grads.sizes()) : Tensor();
      Scores scores = a.describe(bucket, p, products, weights);
      scores.grads = grads.const_data_ptr();
      scores.slopes = slopes.mutable_data_ptr();
      if (for_blocks) scores.mask_grad = a.weighting.pairs_of(mask_grad);
      if (for_bias.defined()) scores.mask_grad.data = for_bias.mutable_data_ptr();
      On(q.device())->attention.weigh(scores);
      put_product(of_query, p.items, p.queries, slopes, k);
      put_product(key_sum, p.items, p.keys, slopes.mT(), q, adds);
      put_product(value_sum, p.items, p.keys, weights.mT(), g, adds);
      if (for_bias.defined()) a.add_mask_grad(mask_grad, bucket, p, for_bias);
    }
    if (adds) of_key.copy_(key_sum), of_value.copy_(value_sum);
  }
  if (for_mask) mask_grad = mask_grad.sum_to_size(call.mask->sizes()).to(call.mask->scalar_type());
  return {a.unpad(kQueries, query_grad), a.unpad(kKeys, key_grad), a.unpad(kKeys, value_grad), mask_grad};
}

}  // namespace ragged
