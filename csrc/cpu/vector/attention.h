// Attention and its derivative, a tile of scores at a time, with a running softmax.
#pragma once

#include "cpu/vector/attention_tile.h"

namespace ragged::cpu::CPU_CAPABILITY {

template <class T>
class AttentionForward {
 public:
  using V = Vectorized<T>;

  explicit AttentionForward(const Attention& attention) : a_(attention), tile_(attention) {}

  void run(const Share& share, int64_t item, int64_t key_head) {
    const int64_t queries = a_.queries.length(item), first = a_.keys[item], count = a_.keys.length(item);
    const bool reused = queries > 2 * kTileQueries;
    const Matrix<T> keys = head_rows(a_.key, first, count, key_head, a_.width, reused ? &keys_ : nullptr);
    const Matrix<T> values = head_rows(a_.value, first, count, key_head, a_.value_width, reused ? &values_ : nullptr);
    for (int64_t head = key_head * a_.group(), end = head + a_.group(); head < end; ++head) {
      for (int64_t query = 0; query < queries; query += kTileQueries) {
        if (!share.owns(query / kTileQueries)) continue;
        tile_.start(item, head, query);
        attend(keys, values, head);
      }
    }
  }

 private:
  void attend(const Matrix<T>& keys, const Matrix<T>& values, int64_t head) {
    const int64_t width = a_.value_width, queries = tile_.queries;
    T* mixed = mixed_.reserve(kTileQueries * width);
    std::fill_n(peak_, kTileQueries, kLowest<T>);
    std::fill_n(sum_, kTileQueries, T(0));
    if (tile_.first_key >= tile_.end_key) std::fill_n(mixed, queries * width, T(0));
    for (int64_t key = tile_.first_key, count; key < tile_.end_key; key += count) {
      const bool later = key > tile_.first_key;
      count = tile_.keys_from(key);
      tile_.score(keys, key, count);
      exponentiate(count);
      tile_.drop(tile_.scores, key, count);
      for (int64_t i = 0; later && i < queries; ++i) scale_row(mixed + i * width, mixed + i * width, width, shrink_[i]);
      gemm(queries, count, width, {tile_.scores, 1, tile_.span}, values.from(key, 0), mixed, width, later);
    }
    for (int64_t i = 0; i < tile_.span; i += V::size()) {
      const V sum = V::loadu(sum_ + i);
      where(sum == V(0), V(0), V(1) / sum).store(sum_ + i);
      finite_shift(V::loadu(peak_ + i)).store(peak_ + i);
    }
    for (int64_t i = 0; i < queries; ++i) {
      scale_row(a_.out.at<T>(tile_.row + i, head), mixed + i * width, width, sum_[i]);
      T* statistics = a_.statistics.at<T>(tile_.row + i, head);
      statistics[0] = peak_[i], statistics[1] = sum_[i];
    }
  }

  static C10_ALWAYS_INLINE V finite_shift(const V& peak) { return where(peak == V(kLowest<T>), V(0), peak); }

  RAGGED_FLATTEN void exponentiate(int64_t count) {
    const int64_t span = tile_.span;
    for (int64_t i = 0; i < span; i += V::size()) {
      T* scores = tile_.scores + i;
      const V before = V::loadu(peak_ + i);
      V peak = before, other = V::loadu(scores + (count - 1) * span);
      for (int64_t j = 0; j + 1 < count; j += 2) {
        peak = Max::combine(peak, V::loadu(scores + j * span));
        other = Max::combine(other, V::loadu(scores + (j + 1) * span));
      }
      peak = Max::combine(peak, other);
      const V shift = finite_shift(peak), shrink = quick_exp(before - shift);
      V sum = shift - shift;  // carries a nan, or makes one of +inf
      for (int64_t j = 0; j < count; ++j) {
        const V weight = quick_exp(V::loadu(scores + j * span) - shift);
        weight.store(scores + j * span);
        sum = sum + weight;
      }
      at::vec::fmadd(V::loadu(sum_ + i), shrink, sum).store(sum_ + i);
      peak.store(peak_ + i);
      shrink.store(shrink_ + i);
    }
  }

  const Attention& a_;
  ScoreTile<T> tile_;
  Buffer<T> keys_, values_, mixed_;
  T peak_[kTileQueries], sum_[kTileQueries], shrink_[kTileQueries];
};

// A share writes the gradients of the tiles of queries and of keys that it owns.
template <class T>
class AttentionBackward {
 public:
  using V = Vectorized<T>;

  AttentionBackward(const Attention& attention, const AttentionGrads& grads, int64_t copy)
      : a_(attention), grads_(grads), tile_(attention), mask_grad_(static_cast<T*>(grads.mask.data)) {
    const int64_t* sizes = grads.mask.sizes;
    if (mask_grad_) mask_grad_ += copy * sizes[0] * sizes[1] * sizes[2] * sizes[3];
  }

  void run(const Share& share, int64_t item, int64_t key_head) {
    const int64_t queries = a_.queries.length(item), first = a_.keys[item], count = a_.keys.length(item);
    const int64_t width = a_.width, value_width = a_.value_width;
    const bool reused = queries > 2 * kTileQueries;
    keys_ = head_rows(a_.key, first, count, key_head, width, reused ? &key_memory_ : nullptr);
    values_ = head_rows(a_.value, first, count, key_head, value_width, reused ? &value_memory_ : nullptr);
    key_grads_ = sums_.reserve(count * (width + value_width));
    value_grads_ = key_grads_ + count * width;
    std::fill_n(key_grads_, count * (width + value_width), T(0));
    for (int64_t head = key_head * a_.group(), end = head + a_.group(); head < end; ++head) {
      for (int64_t query = 0; query < queries; query += kTileQueries) attend(share, item, head, query);
    }
    for (int64_t j = 0; j < count; ++j) {
      if (!share.owns(j / kTileKeys)) continue;
      scale_row(grads_.key.at<T>(first + j, key_head), key_grads_ + j * width, width, static_cast<T>(a_.scale));
      scale_row(grads_.value.at<T>(first + j, key_head), value_grads_ + j * value_width, value_width, T(1));
    }
  }

 private:
  void attend(const Share& share, int64_t item, int64_t head, int64_t query) {
    tile_.start(item, head, query);
    const int64_t width = a_.width, value_width = a_.value_width, queries = tile_.queries, span = tile_.span;
    const bool reused = tile_.end_key - tile_.first_key > kTileQueries, owned = share.owns(query / kTileQueries);
    const Matrix<T> rows = head_rows(a_.query, tile_.row, queries, head, width, reused ? &query_memory_ : nullptr);
    const Matrix<T> grads =
        head_rows(grads_.out, tile_.row, queries, head, value_width, reused ? &grad_memory_ : nullptr);
    T* transposed = tile_memory_.reserve(kTileQueries * (value_width + width));
    T* query_grads = transposed + kTileQueries * value_width;
    transpose_rows(grads.data, grads.row_stride, queries, value_width, transposed, span);
    read_statistics(grads, head);
    if (tile_.first_key >= tile_.end_key) std::fill_n(query_grads, queries * width, T(0));

    for (int64_t key = tile_.first_key, count; key < tile_.end_key; key += count) {
      count = tile_.keys_from(key);
      const bool owns_keys = share.owns(key / kTileKeys);
      if (!owned && !owns_keys) continue;
      tile_.score(keys_, key, count);
      gemm(count, value_width, span, values_.from(key, 0), {transposed, span, 1}, slopes_, span, false);
      tile_.drop(slopes_, key, count);
      differentiate(count);
      if (owns_keys) {
        tile_.drop(tile_.scores, key, count);
        gemm(count, queries, value_width, {tile_.scores, span, 1}, grads, value_grads_ + key * value_width, value_width,
             true);
        gemm(count, queries, width, {slopes_, span, 1}, rows, key_grads_ + key * width, width, true);
      }
      if (!owned) continue;
      gemm(queries, count, width, {slopes_, 1, span}, keys_.from(key, 0), query_grads, width, key > tile_.first_key);
      for (int64_t i = 0; mask_grad_ && i < queries; ++i) {
        T* to = mask_grad_ + grads_.mask.place(item, head, query + i, key);
        for (int64_t j = 0; j < count; ++j) to[j * grads_.mask.strides[3]] += slopes_[j * span + i];
      }
    }
    for (int64_t i = 0; owned && i < queries; ++i)
      scale_row(grads_.query.at<T>(tile_.row + i, head), query_grads + i * width, width, static_cast<T>(a_.scale));
  }

  RAGGED_FLATTEN void read_statistics(const Matrix<T>& grads, int64_t head) {
    for (int64_t i = 0; i < tile_.queries; ++i) {
      const T *statistics = a_.statistics.at<T>(tile_.row + i, head), *out = a_.out.at<T>(tile_.row + i, head);
      V dot(0);
      int64_t d = 0;
      for (; d + V::size() <= a_.value_width; d += V::size())
        dot = at::vec::fmadd(V::loadu(out + d), V::loadu(&grads(i, d)), dot);
      T sums[V::size()];
      across_lanes<Sum>(dot).store(sums);
      for (; d < a_.value_width; ++d) sums[0] += out[d] * grads(i, d);
      shift_[i] = statistics[0], factor_[i] = statistics[1], mean_slope_[i] = sums[0];
    }
  }

  // Turns the scores into weights, and the weights' gradients into those of the scores.
  RAGGED_FLATTEN void differentiate(int64_t count) {
    const int64_t span = tile_.span;
    for (int64_t i = 0; i < span; i += V::size()) {
      const V shift = V::loadu(shift_ + i), factor = V::loadu(factor_ + i), mean = V::loadu(mean_slope_ + i);
      for (int64_t at = i; at < count * span; at += span) {
        const V weight = quick_exp(V::loadu(tile_.scores + at) - shift) * factor;
        weight.store(tile_.scores + at);
        (weight * (V::loadu(slopes_ + at) - mean)).store(slopes_ + at);
      }
    }
  }

  const Attention& a_;
  const AttentionGrads& grads_;
  ScoreTile<T> tile_;
  T* mask_grad_;
  Matrix<T> keys_, values_;
  T *key_grads_, *value_grads_;
  Buffer<T> key_memory_, value_memory_, query_memory_, grad_memory_, tile_memory_, sums_;
  alignas(64) T slopes_[kTileKeys * kTileQueries];
  T shift_[kTileQueries] = {}, factor_[kTileQueries] = {}, mean_slope_[kTileQueries] = {};
};

// `make(worker)` gives one of the classes above.
template <class Make>
void for_each_head(const Attention& a, Sharing sharing, const Make& make) {
  const auto cost = [&](int64_t item) {
    const double queries = a.queries.length(item), keys = a.keys.length(item);
    const double seen = std::min(keys, std::min<double>(a.left, queries / 2) + std::min<double>(a.right, keys));
    return (queries + 8) * (seen + 16) * (a.width + a.value_width + 16) * a.group();
  };
  for_each_share(a.queries.items, a.key_heads, cost, sharing, [&](const Share& share, int64_t worker) {
    const auto pass = make(worker);
    for (int64_t item = share.first; item < share.last; ++item) {
      for (int64_t head = share.head; head < share.end_head; ++head) pass->run(share, item, head);
    }
  });
}

inline void attention(const Attention& a) {
  const auto typed = [&](auto zero) {
    for_each_head(a, {}, [&](int64_t) { return std::make_unique<AttentionForward<decltype(zero)>>(a); });
  };
  a.dtype == c10::kFloat ? typed(float{}) : typed(double{});
}

inline void attention_backward(const Attention& a, const AttentionGrads& grads) {
  const auto typed = [&](auto zero) {
    for_each_head(a, {true, grads.copies}, [&](int64_t worker) {
      return std::make_unique<AttentionBackward<decltype(zero)>>(a, grads, worker);
    });
  };
  a.dtype == c10::kFloat ? typed(float{}) : typed(double{});
}

}  // namespace ragged::cpu::CPU_CAPABILITY
