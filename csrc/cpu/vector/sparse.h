// Kernels on the entries of sparse tensors.
#pragma once

#include "cpu/vector/common.h"

namespace ragged::cpu::CPU_CAPABILITY {

constexpr int64_t kBlock = 1024;  // entries whose keys stay in the first-level cache
constexpr int64_t kGrain = 4096;

// Calls `body(begin, end)` on blocks of entries until one returns false.
inline bool all_blocks(int64_t count, int64_t grain, c10::function_ref<bool(int64_t, int64_t)> body) {
  std::atomic<bool> good{true};
  in_parallel(count, grain, [&](int64_t begin, int64_t end) {
    for (; begin < end && good; begin += kBlock) {
      if (!body(begin, lesser(begin + kBlock, end))) good = false;
    }
  });
  return good;
}

// Calls `use(i, index)` for the entries [begin, end), with i counted from `begin`. False if an index is out of range.
template <class Use>
bool scan_axis(const Axis& axis, int64_t begin, int64_t end, const Use& use) {
  const uint64_t last = axis.size - 1;
  uint64_t signs = 0;  // without a branch or a comparison, so that the loop vectorises
  const auto scan = [&](const auto* indices) {
    for (int64_t i = 0; i < end - begin; ++i) {
      const auto index = indices[begin + i];
      signs |= static_cast<uint64_t>(index) | (last - static_cast<uint64_t>(index));
      use(i, index);
    }
  };
  if (axis.indices.narrow) {
    scan(static_cast<const int32_t*>(axis.indices.data));
  } else {
    scan(static_cast<const int64_t*>(axis.indices.data));
  }
  return signs >> 63 == 0;
}

inline bool block_keys(const Entries& entries, int64_t begin, int64_t end, int64_t* keys) {
  if (entries.rows.starts.data) {
    for (int64_t row = entries.rows.find(begin), entry = begin; entry < end; ++row) {
      const int64_t stop = lesser(entries.rows.starts[row + 1], end);
      std::fill(keys + (entry - begin), keys + (stop - begin), row * entries.row_weight);
      entry = stop;
    }
  } else {
    std::fill_n(keys, end - begin, 0);
  }
  return std::all_of(entries.axes, entries.axes + entries.dims, [&](const Axis& axis) {
    const uint64_t weight = axis.weight;  // unsigned, since a bad index may overflow before it is noticed
    return scan_axis(axis, begin, end, [=](int64_t i, int64_t index) { keys[i] += index * weight; });
  });
}

inline bool keys(const Entries& entries, int64_t* out) {
  return all_blocks(entries.count, kGrain,
                    [&](int64_t begin, int64_t end) { return block_keys(entries, begin, end, out + begin); });
}

template <class T>
void gather_block(const Gather gather, const int64_t* keys, int64_t begin, int64_t count) {
  const int64_t width = gather.width, stride = gather.table_stride;
  const T* table = static_cast<const T*>(gather.table);
  T* __restrict out = static_cast<T*>(gather.out) + begin * width;
  const auto run = [&](const auto& combine) {
    if (width == 1) {
      for (int64_t i = 0; i < count; ++i) out[i] = combine(i, table[keys[i]]);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      const T* row = table + keys[i];
      if (stride == 1) {
        for (int64_t j = 0; j < width; ++j) out[i * width + j] = combine(i * width + j, row[j]);
      } else {
        for (int64_t j = 0; j < width; ++j) out[i * width + j] = combine(i * width + j, row[j * stride]);
      }
    }
  };
  if (!gather.values) return run([](int64_t, T element) { return element; });
  const T* values = static_cast<const T*>(gather.values) + begin * width;
  run([=](int64_t i, T element) { return product(values[i], element); });
}

inline bool gather(const Entries& entries, const Gather& gather) {
  void (*typed)(Gather, const int64_t*, int64_t, int64_t) = nullptr;
  with_product_type(gather.dtype, [&](auto zero) { typed = gather_block<decltype(zero)>; });
  return all_blocks(entries.count, divide_up(kGrain, divide_up(gather.width, 8)), [&](int64_t begin, int64_t end) {
    int64_t keys[kBlock];
    if (!block_keys(entries, begin, end, keys)) return false;
    typed(gather, keys, begin, end - begin);
    return true;
  });
}

inline bool copy_indices(const Entries& entries, void* out) {
  return all_blocks(entries.count, 4 * kGrain, [&](int64_t begin, int64_t end) {
    bool good = true;
    for (int64_t d = 0; d < entries.dims; ++d) {
      const int64_t first = d * entries.count + begin;
      good &= scan_axis(entries.axes[d], begin, end,
                        [=](int64_t i, auto index) { static_cast<decltype(index)*>(out)[first + i] = index; });
    }
    return good;
  });
}

inline bool increases(const int64_t* keys, int64_t count) {
  return all_blocks(count - 1, 4 * kGrain, [&](int64_t begin, int64_t end) {
    int64_t signs = 0;
    for (int64_t i = begin; i < end; ++i) signs |= keys[i + 1] - keys[i] - 1;
    return signs >= 0;
  });
}

inline bool match(const int64_t* a, int64_t a_count, const int64_t* b, int64_t b_count, int64_t* partners) {
  if (!increases(a, a_count) || !increases(b, b_count)) return false;
  const bool search = b_count / 32 > a_count;  // cheaper than walking through b
  // Four merges advance together, because each step of one waits for the step before.
  constexpr int kLanes = 4;
  in_parallel(a_count, kGrain, [&](int64_t begin, int64_t end) {
    const auto lower_bound = [&](int64_t i) { return std::lower_bound(b, b + b_count, a[i]) - b; };
    const auto step = [=](int64_t& i, int64_t& j) {
      const int64_t x = a[i], y = b[j];
      partners[i] = j | -static_cast<int64_t>(x != y);
      i += x <= y;
      j += y <= x;
    };
    int64_t i[kLanes], j[kLanes], stop[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      i[lane] = begin + (end - begin) * lane / kLanes;
      stop[lane] = begin + (end - begin) * (lane + 1) / kLanes;
      j[lane] = lower_bound(i[lane]);
    }
    while (!search) {
      int64_t safe_steps = a_count;
      for (int lane = 0; lane < kLanes; ++lane)
        safe_steps = std::min({safe_steps, stop[lane] - i[lane], b_count - j[lane]});
      if (safe_steps == 0) break;
      while (safe_steps--) {
        for (int lane = 0; lane < kLanes; ++lane) step(i[lane], j[lane]);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int64_t x = i[lane], y = j[lane]; x < stop[lane];) {
        if (search) y = lower_bound(x);
        if (y == b_count) {
          std::fill(partners + x, partners + stop[lane], -1);
          break;
        }
        step(x, y);
      }
    }
  });
  return true;
}

}  // namespace ragged::cpu::CPU_CAPABILITY
