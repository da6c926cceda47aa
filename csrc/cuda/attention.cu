// Attention for the options that torch's fused kernels lack. A thread takes one row of one head and recomputes each
// score that it needs, so memory is linear in the rows, nothing is atomic, and nothing waits for the host.
#include <cmath>

#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {
namespace attending {

template <class T>
RAGGED_DEVICE T dot(const T* a, const T* b, int64_t width) {
  T sum = 0;
  for (int64_t d = 0; d < width; ++d) sum += a[d] * b[d];
  return sum;
}

template <class T>
RAGGED_DEVICE void add_scaled(T* to, const T* from, T factor, int64_t width) {
  for (int64_t d = 0; d < width; ++d) to[d] += factor * from[d];
}

template <class T>
RAGGED_DEVICE T* zeroed(T* row, int64_t width) {
  for (int64_t d = 0; d < width; ++d) row[d] = 0;
  return row;
}

// Query `i` of an item, in one head. Keys are numbered within the item.
template <class T>
struct Query {
  const Attention& a;
  int64_t item;
  int64_t head;
  int64_t i;

  RAGGED_DEVICE int64_t first_key() const { return greater(i - a.left, 0); }
  RAGGED_DEVICE int64_t end_key() const { return lesser(i + a.right + 1, a.keys.length(item)); }
  RAGGED_DEVICE T* row_of(const Heads& heads) const { return heads.at<T>(a.queries[item] + i, head); }
  RAGGED_DEVICE T* row_of(const Heads& heads, int64_t j) const {
    return heads.at<T>(a.keys[item] + j, head / a.group());
  }

  RAGGED_DEVICE T score(int64_t j) const {
    const T product = dot(row_of(a.query), row_of(a.key, j), a.width) * static_cast<T>(a.scale);
    if (!a.mask.data) return product;
    const int64_t at = a.mask.place(item, head, i, j);
    if (a.mask.is_bool) return static_cast<const uint8_t*>(a.mask.data)[at] ? product : -INFINITY;
    return product + static_cast<const T*>(a.mask.data)[at];
  }

  RAGGED_DEVICE T gain(int64_t j) const {
    if (!a.dropout.seed) return 1;
    const uint64_t stream = a.dropout.stream((a.queries[item] + i) * a.heads + head);
    const auto low = static_cast<uint32_t>(stream), high = static_cast<uint32_t>(stream >> 32);
    return a.dropout.keeps(low, high, static_cast<uint32_t>(j)) ? static_cast<T>(a.dropout.gain) : 0;
  }

  RAGGED_DEVICE T weight(int64_t j) const {
    return std::exp(score(j) - row_of(a.statistics)[0]) * row_of(a.statistics)[1];
  }

  // The gradient of a score.
  RAGGED_DEVICE T slope(const AttentionGrads& grads, int64_t j, T its_weight) const {
    const T* grad = row_of(grads.out);
    return its_weight *
           (gain(j) * dot(grad, row_of(a.value, j), a.value_width) - dot(grad, row_of(a.out), a.value_width));
  }
};

// Neighbouring threads take neighbouring rows, and so mostly read the same keys.
template <class T>
RAGGED_DEVICE Query<T> query_of(const Attention& a, int64_t thread) {
  const int64_t row = thread % a.queries.total, item = a.queries.find(row);
  return {a, item, thread / a.queries.total, row - a.queries[item]};
}

template <class T>
void forward(const Attention& a) {
  for_each(a.queries.total * a.heads, [=] RAGGED_DEVICE(int64_t thread) {
    const Query<T> query = query_of<T>(a, thread);
    T *out = zeroed(query.row_of(a.out), a.value_width), peak = -INFINITY, sum = 0;
    for (int64_t j = query.first_key(); j < query.end_key(); ++j) {
      const T score = query.score(j);
      if (score == -INFINITY) continue;
      if (score > peak) {
        const T shrink = std::exp(peak - score);
        for (int64_t d = 0; d < a.value_width; ++d) out[d] *= shrink;
        sum *= shrink;
        peak = score;
      }
      const T weight = std::exp(score - peak);
      sum += weight;
      add_scaled(out, query.row_of(a.value, j), weight * query.gain(j), a.value_width);
    }
    const T factor = sum == 0 ? 0 : 1 / sum;
    for (int64_t d = 0; d < a.value_width; ++d) out[d] *= factor;
    query.row_of(a.statistics)[0] = peak == -INFINITY ? 0 : peak;
    query.row_of(a.statistics)[1] = factor;
  });
}

// A thread to an element of the mask, which sums over all the scores that share it.
template <class T>
void mask_backward(const Attention& a, const AttentionGrads& grads) {
  const int64_t* shape = grads.mask.sizes;
  for_each(shape[0] * shape[1] * shape[2] * shape[3], [=] RAGGED_DEVICE(int64_t element) {
    int64_t from[4], to[4];
    for (int64_t d = 3, rest = element; d >= 0; rest /= grads.mask.sizes[d--]) {
      from[d] = rest % grads.mask.sizes[d];
      to[d] = grads.mask.sizes[d] == 1 ? INT64_MAX : from[d] + 1;
    }
    if (grads.mask.in_blocks()) {
      const int64_t item = grads.mask.blocks.find(from[3]), pair = from[3] - grads.mask.blocks[item];
      const int64_t keys = greater(a.keys.length(item), 1);
      from[0] = item, from[2] = greater(pair, 0) / keys, from[3] = greater(pair, 0) % keys;
      to[0] = from[0] + 1, to[2] = from[2] + 1, to[3] = from[3] + 1;
    }
    double sum = 0;
    for (int64_t item = from[0]; item < lesser(to[0], a.queries.items); ++item) {
      for (int64_t head = from[1]; head < lesser(to[1], a.heads); ++head) {
        for (int64_t i = from[2]; i < lesser(to[2], a.queries.length(item)); ++i) {
          const Query<T> query{a, item, head, i};
          for (int64_t j = greater(from[3], query.first_key()); j < lesser(to[3], query.end_key()); ++j)
            sum += query.slope(grads, j, query.weight(j));
        }
      }
    }
    static_cast<T*>(grads.mask.data)[element] = static_cast<T>(sum);
  });
}

template <class T>
void backward(const Attention& a, const AttentionGrads& grads) {
  const auto scale = static_cast<T>(a.scale);
  for_each(a.queries.total * a.heads, [=] RAGGED_DEVICE(int64_t thread) {
    const Query<T> query = query_of<T>(a, thread);
    T* out = zeroed(query.row_of(grads.query), a.width);
    for (int64_t j = query.first_key(); j < query.end_key(); ++j)
      add_scaled(out, query.row_of(a.key, j), query.slope(grads, j, query.weight(j)) * scale, a.width);
  });
  for_each(a.keys.total * a.key_heads, [=] RAGGED_DEVICE(int64_t thread) {
    const int64_t row = thread % a.keys.total, key_head = thread / a.keys.total;
    const int64_t item = a.keys.find(row), j = row - a.keys[item];
    T* key = zeroed(grads.key.at<T>(row, key_head), a.width);
    T* value = zeroed(grads.value.at<T>(row, key_head), a.value_width);
    for (int64_t head = key_head * a.group(); head < (key_head + 1) * a.group(); ++head) {
      for (int64_t i = greater(j - a.right, 0); i < lesser(j + a.left + 1, a.queries.length(item)); ++i) {
        const Query<T> query{a, item, head, i};
        const T weight = query.weight(j);
        add_scaled(key, query.row_of(a.query), query.slope(grads, j, weight) * scale, a.width);
        add_scaled(value, query.row_of(grads.out), weight * query.gain(j), a.value_width);
      }
    }
  });
  if (grads.mask.data) mask_backward<T>(a, grads);
}

}  // namespace attending

void attention(const Attention& a) {
  a.dtype == c10::kFloat ? attending::forward<float>(a) : attending::forward<double>(a);
}

void attention_backward(const Attention& a, const AttentionGrads& grads) {
  a.dtype == c10::kFloat ? attending::backward<float>(a, grads) : attending::backward<double>(a, grads);
}

}  // namespace ragged::RAGGED_GRID
