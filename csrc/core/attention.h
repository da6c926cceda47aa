// What the attention kernels of all devices are given. They compute in float or double.
#pragma once

#include <c10/core/ScalarType.h>

#include "core/portable.h"

namespace ragged {

// A tensor of shape (rows, heads, width) whose last dim is contiguous. Strides are in elements.
struct Heads {
  void* data;
  int64_t row_stride;
  int64_t head_stride;

  template <class T>
  RAGGED_INLINE T* at(int64_t row, int64_t head) const {
    return static_cast<T*>(data) + row * row_stride + head * head_stride;
  }
};

// A tensor that broadcasts to (items, heads, queries, keys). A dim of size 1 has stride 0. In blocks, it is
// (1, heads, 1, pairs) instead, and the last dim holds each item's matrix in turn.
struct Pairs {
  void* data;  // null if there is none
  c10::ScalarType dtype;
  int64_t sizes[4];
  int64_t strides[4];
  Offsets blocks;  // where each matrix starts
  Offsets keys;

  RAGGED_INLINE bool in_blocks() const { return blocks.starts.data != nullptr; }

  // All that the places of one query have in common.
  struct Line {
    int64_t start, first_key;
  };

  RAGGED_INLINE Line line(int64_t item, int64_t head, int64_t query) const {
    return {item * strides[0] + head * strides[1] + greater(lesser(query, sizes[2] - 1), 0) * strides[2],
            in_blocks() ? blocks[item] + query * keys.length(item) : 0};
  }

  // A GPU checks sizes while it already uses them, so the place is kept inside the tensor.
  RAGGED_INLINE int64_t place(const Line& line, int64_t key) const {
    return line.start + greater(lesser(line.first_key + key, sizes[3] - 1), 0) * strides[3];
  }
  RAGGED_INLINE int64_t place(int64_t item, int64_t head, int64_t query, int64_t key) const {
    return place(line(item, head, query), key);
  }
};

// Whether a weight is dropped is a hash of its place, so the backward pass needs no stored mask.
struct Dropout {
  const int64_t* seed;  // null if nothing is dropped
  uint32_t threshold;
  double gain;

  RAGGED_INLINE uint64_t stream(int64_t number) const {
    uint64_t x = *seed + (number + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  // `low` and `high` are the halves of a query's stream.
  RAGGED_INLINE bool keeps(uint32_t low, uint32_t high, uint32_t key) const {
    uint32_t x = low + key * 0x9e3779b9u;
    x = (x ^ (x >> 16)) * 0x7feb352du ^ high;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return (x ^ (x >> 16)) >= threshold;
  }
};

// How the products of queries and keys become weights.
struct Weighting {
  Offsets queries;
  Offsets keys;
  int64_t heads;
  Pairs mask;
  // Query i of an item sees its keys from i - left to i + right.
  int64_t left;
  int64_t right;
  double scale;
  Dropout dropout;
};

// Some scores of `count` items, as contiguous tensors of shape (count, heads, rows, columns). Those that are read are
// float or double, and those that are written have `dtype`. One that is written may be the one before it here.
struct Scores : Weighting {
  const int64_t* items;
  int64_t count;
  int64_t first_query, rows;
  int64_t first_key, columns;
  c10::ScalarType dtype;
  const void* products;
  void* weights;
  // In the backward pass: the gradients of the weights, of the products, and if wanted of the mask. The last is float
  // or double. Unless it is in blocks, it has the shape of the others.
  const void* grads;
  void* slopes;
  Pairs mask_grad;
};

struct Attention : Weighting {
  int64_t key_heads;
  int64_t width;
  int64_t value_width;
  c10::ScalarType dtype;
  Heads query;
  Heads key;
  Heads value;
  Heads out;
  // Two numbers: a weight is exp(score - first) * second. One logsumexp would lose the sum beside a huge bias.
  Heads statistics;

  RAGGED_INLINE int64_t group() const { return heads / key_heads; }
};

struct AttentionGrads {
  Heads out;
  Heads query;
  Heads key;
  Heads value;
  // Zeroed. Where items or heads share the mask, there are `copies` of it, one for each thread that adds to it.
  Pairs mask;
  int64_t copies;
};

}  // namespace ragged
