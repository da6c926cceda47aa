// A tile of attention scores. It is held transposed, a key to a row and a query to a lane, so that the softmax never
// reduces across lanes and only the queries have to be transposed.
#pragma once

#include "cpu/vector/gemm.h"

namespace ragged::cpu::CPU_CAPABILITY {

constexpr int64_t kTileQueries = kTileVectors == 4 ? 64 : 48;
constexpr int64_t kTileKeys = 96;

// Uninitialised memory that grows as needed, aligned to a cache line.
template <class T>
class Buffer {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) memory_.reset(new T[(capacity_ = count) + 64]);
    return memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) % 64) / sizeof(T);
  }

 private:
  std::unique_ptr<T[]> memory_;
  int64_t capacity_ = -1;
};

template <class T>
C10_ALWAYS_INLINE void scale_row(T* to, const T* from, int64_t width, T factor) {
  using V = Vectorized<T>;
  int64_t d = 0;
  for (; d + V::size() <= width; d += V::size()) (V::loadu(from + d) * V(factor)).store(to + d);
  for (; d < width; ++d) to[d] = from[d] * factor;
}

// Rows of one head. With a buffer they are copied together, since rows far apart evict each other from the caches.
template <class T>
Matrix<T> head_rows(const Heads& heads, int64_t first, int64_t count, int64_t head, int64_t width, Buffer<T>* buffer) {
  const Matrix<T> rows{heads.at<T>(first, head), heads.row_stride, 1};
  if (!buffer || rows.row_stride == width) return rows;
  T* together = buffer->reserve(count * width);
  for (int64_t i = 0; i < count; ++i) scale_row(together + i * width, &rows(i, 0), width, T(1));
  return {together, width, 1};
}

template <class T>
class ScoreTile {
 public:
  using V = Vectorized<T>;

  explicit ScoreTile(const Attention& attention)
      : a_(attention), query_(query_memory_.reserve(a_.width * kTileQueries)) {}

  // Takes the queries of `item` from `first` on.
  void start(int64_t item, int64_t head, int64_t first) {
    item_ = item, head_ = head, first_ = first;
    row = a_.queries[item] + first;
    queries = lesser(kTileQueries, a_.queries.length(item) - first);
    span = divide_up(queries, V::size()) * V::size();
    first_key = greater(first - a_.left, 0);
    end_key = lesser(first + queries + a_.right, a_.keys.length(item));
    transpose_rows(a_.query.at<T>(row, head), a_.query.row_stride, queries, a_.width, query_, span);
    scale_row(query_, query_, a_.width * span, static_cast<T>(a_.scale));
    for (int64_t i = 0; a_.dropout.seed && i < span; ++i) {
      const uint64_t stream = a_.dropout.stream((row + i) * a_.heads + head);
      low_[i] = static_cast<uint32_t>(stream), high_[i] = static_cast<uint32_t>(stream >> 32);
    }
  }

  // Tiles of keys start at multiples of kTileKeys, so that they have the same numbers for all queries.
  int64_t keys_from(int64_t key) const { return lesser((key / kTileKeys + 1) * kTileKeys, end_key) - key; }

  // Fills `scores` for `count` of the item's `keys`, from `key` on.
  void score(const Matrix<T>& keys, int64_t key, int64_t count) {
    gemm(count, a_.width, span, keys.from(key, 0), {query_, span, 1}, scores, span, false);
    if (a_.mask.data) a_.mask.dtype == c10::kBool ? apply_mask<bool>(key, count) : apply_mask<T>(key, count);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t lowest = key + j - a_.right - first_, highest = key + j + a_.left - first_;
      if (lowest <= 0 && highest >= queries - 1) continue;
      const V low(clamp(lowest, 0, span)), high(clamp(highest, -1, span)), steps = V::arange(T(0), T(1));
      for (int64_t i = 0; i < span; i += V::size()) {
        const V lanes = steps + V(i);
        where((lanes >= low) & (lanes <= high), V::loadu(scores + j * span + i), V(kLowest<T>))
            .store(scores + j * span + i);
      }
    }
  }

  // Applies dropout to a tile of this shape.
  void drop(T* __restrict tile, int64_t key, int64_t count) const {
    const Dropout dropout = a_.dropout;
    const T gain = static_cast<T>(dropout.gain);
    for (int64_t j = 0, lanes = span; dropout.seed && j < count; ++j) {
      for (int64_t i = 0; i < lanes; ++i)
        tile[j * lanes + i] *= dropout.keeps(low_[i], high_[i], static_cast<uint32_t>(key + j)) ? gain : T(0);
    }
  }

  int64_t row;  // of the first query, in the batch
  int64_t queries;
  int64_t span;  // the queries, rounded up to whole vectors
  int64_t first_key;
  int64_t end_key;
  alignas(64) T scores[kTileKeys * kTileQueries];

 private:
  template <class M>
  void apply_mask(int64_t key, int64_t count) {
    const int64_t stride = a_.mask.strides[3], lanes = span;
    for (int64_t i = 0; i < queries; ++i) {
      const M* mask = static_cast<const M*>(a_.mask.data) + a_.mask.place(item_, head_, first_ + i, key);
      for (int64_t j = 0; j < count; ++j) {
        T& score = scores[j * lanes + i];
        if constexpr (std::is_same_v<M, bool>) {
          const T choices[] = {kLowest<T>, score};
          score = choices[c10::load(mask + j * stride)];
        } else {
          score += mask[j * stride];
        }
      }
    }
  }

  const Attention& a_;
  Buffer<T> query_memory_;
  T* query_;  // transposed and scaled
  int64_t item_, head_, first_;
  uint32_t low_[kTileQueries], high_[kTileQueries];
};

}  // namespace ragged::cpu::CPU_CAPABILITY
