// Gathering elements within items, and the adjoints of gathering.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/schedule.h"

namespace ragged::cpu {
namespace {

// Calls `body(block, part, parts)`: a long item is cut into parts, one for each thread.
bool all_parts(const Offsets& work, int64_t width, c10::function_ref<bool(const Block&, int64_t, int64_t)> body) {
  std::atomic<bool> good{true};
  for_each_block(work, width, {width, 4, true}, [&](const Block& block) {
    const int64_t parts = block.shared ? thread_count() : 1;
    in_parallel(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        if (!body(block, part, parts)) good = false;
      }
    });
  });
  return good;
}

// Apart from the loops around it, so that all it needs stays in registers.
template <class T, class Index>
C10_NOINLINE bool gather_run(const T* values, const Index* index, T* __restrict out, int64_t count, int64_t width,
                             int64_t length, int64_t wrap) {
  bool good = true;
  const auto one = [&](int64_t at, const T* column) {
    const int64_t row = index[at] + (index[at] < 0 ? wrap : 0);
    if (C10_LIKELY(within(row, length))) {
      out[at] = column[row * width];
    } else {
      out[at] = {};
      good = false;
    }
  };
  if (width == 1) {
    for (int64_t at = 0; at < count; ++at) one(at, values);
  } else {
    for (int64_t at = 0; at < count; at += width) {
      for (int64_t column = 0; column < width; ++column) one(at + column, values + column);
    }
  }
  return good;
}

template <size_t kBytes>
bool gather_typed(const Batch& batch, const Lookup& any_lookup, void* output) {
  using T = std::array<char, kBytes>;
  return all_parts(any_lookup.offsets, batch.width, [&](const Block block, int64_t part, int64_t parts) {
    const Lookup lookup = any_lookup;
    const int64_t width = batch.width;
    T* out = static_cast<T*>(output);
    bool good = true;
    for (int64_t item = block.first; item < block.last; ++item) {
      const T* values = static_cast<const T*>(batch.values) + batch.offsets[item] * width;
      const int64_t length = batch.offsets.length(item), first = lookup.offsets[item],
                    count = lookup.offsets.length(item);
      const int64_t begin = parts == 1 ? 0 : count * part / parts,
                    end = parts == 1 ? count : count * (part + 1) / parts;
      const int64_t at = (first + begin) * width, wrap = lookup.bounds == Bounds::kWrapNegative ? length : 0;
      const auto run = [&](const auto* index) {
        return gather_run(values, index + at, out + at, (end - begin) * width, width, length, wrap);
      };
      good &= lookup.index.narrow ? run(static_cast<const int32_t*>(lookup.index.data))
                                  : run(static_cast<const int64_t*>(lookup.index.data));
    }
    return good || lookup.bounds == Bounds::kSkip;
  });
}

// Clears the columns [left, right) of an item, and adds to them.
template <class T, class Index>
C10_NOINLINE bool scatter_columns(const T* source, const Index* index, T* __restrict out, int64_t count, int64_t width,
                                  int64_t length, int64_t wrap, int64_t left, int64_t right) {
  if (right - left == width) {
    std::fill_n(out, length * width, T{});
  } else {
    for (int64_t row = 0; row < length; ++row) std::fill(out + row * width + left, out + row * width + right, T{});
  }
  bool good = true;
  for (int64_t at = 0; at < count; at += width) {
    for (int64_t column = left; column < right; ++column) {
      const int64_t row = index[at + column] + (index[at + column] < 0 ? wrap : 0);
      if (C10_LIKELY(within(row, length))) {
        out[row * width + column] += source[at + column];
      } else {
        good = false;
      }
    }
  }
  return good;
}

// Fills the rows [begin, end) of an item, and passes over the indices of its other rows.
template <class T>
C10_ALWAYS_INLINE bool scatter_rows(const T* source, const Lookup& lookup, T* __restrict out, int64_t item,
                                    int64_t width, int64_t length, int64_t begin, int64_t end) {
  // A wide row is written when it is first hit, which spares a pass to clear it.
  std::vector<bool> written(width >= 32 ? end - begin : 0);
  if (written.empty()) std::fill(out + begin * width, out + end * width, T{});
  bool good = true;
  for (int64_t i = lookup.offsets[item], stop = lookup.offsets[item + 1]; i < stop; ++i) {
    const int64_t row = lookup.row(i, length);
    good &= within(row, length);
    if (row < begin || row >= end) continue;
    if (!written.empty() && !written[row - begin]) {
      written[row - begin] = true;
      std::copy_n(source + i * width, width, out + row * width);
      continue;
    }
    for (int64_t column = 0; column < width; ++column) out[row * width + column] += source[i * width + column];
  }
  for (size_t row = 0; row < written.size(); ++row) {
    if (!written[row]) std::fill_n(out + (begin + row) * width, width, T{});
  }
  return good;
}

// Each part owns some rows of the output, or some cache lines of each row, so sums come in one order.
template <class T>
bool scatter_typed(const Batch& batch, const Lookup& any_lookup, void* output) {
  const Offsets& work = batch.offsets.total > any_lookup.offsets.total ? batch.offsets : any_lookup.offsets;
  return all_parts(work, batch.width, [&](const Block block, int64_t part, int64_t parts) {
    const Lookup lookup = any_lookup;
    constexpr int64_t kLine = 64 / sizeof(T);
    const int64_t width = batch.width, lines = width / kLine;
    const int64_t left = lines * part / parts * kLine,
                  right = part + 1 == parts ? width : lines * (part + 1) / parts * kLine;
    const T* source = static_cast<const T*>(batch.values);
    bool good = true;
    for (int64_t item = block.first; item < block.last; ++item) {
      T* out = static_cast<T*>(output) + batch.offsets[item] * width;
      const int64_t length = batch.offsets.length(item);
      if (!lookup.per_element) {
        good &= scatter_rows(source, lookup, out, item, width, length, parts == 1 ? 0 : length * part / parts,
                             parts == 1 ? length : length * (part + 1) / parts);
      } else if (left < right) {
        const int64_t at = lookup.offsets[item] * width, count = lookup.offsets.length(item) * width;
        const int64_t wrap = lookup.bounds == Bounds::kWrapNegative ? length : 0;
        const auto run = [&](const auto* index) {
          return scatter_columns(source + at, index + at, out, count, width, length, wrap, left, right);
        };
        good &= lookup.index.narrow ? run(static_cast<const int32_t*>(lookup.index.data))
                                    : run(static_cast<const int64_t*>(lookup.index.data));
      }
    }
    return good || lookup.bounds == Bounds::kSkip;
  });
}

}  // namespace

bool gather_elements(const Batch& batch, const Lookup& lookup, void* out) {
  switch (c10::elementSize(batch.dtype)) {
    case 1:
      return gather_typed<1>(batch, lookup, out);
    case 2:
      return gather_typed<2>(batch, lookup, out);
    case 4:
      return gather_typed<4>(batch, lookup, out);
    case 8:
      return gather_typed<8>(batch, lookup, out);
    default:
      return gather_typed<16>(batch, lookup, out);
  }
}

bool scatter_add(const Batch& batch, const Lookup& lookup, void* out) {
  switch (batch.dtype) {
    case c10::kFloat:
      return scatter_typed<float>(batch, lookup, out);
    case c10::kDouble:
      return scatter_typed<double>(batch, lookup, out);
    case c10::kComplexFloat:
      return scatter_typed<c10::complex<float>>(batch, lookup, out);
    default:
      return scatter_typed<c10::complex<double>>(batch, lookup, out);
  }
}

bool place_items(const Batch& batch, Indices firsts, int64_t total, void* output) {
  const Offsets offsets = batch.offsets;
  std::vector<char> taken(total);
  for (int64_t item = 0; item < offsets.items; ++item) {
    const int64_t length = offsets.length(item);
    if (length == 0) continue;
    if (firsts[item] < 0 || firsts[item] > total - length) return false;
    char overlap = 0, *marks = taken.data() + firsts[item];
    for (int64_t row = 0; row < length; ++row) overlap |= std::exchange(marks[row], 1);
    if (overlap) return false;
  }
  const int64_t bytes = batch.width * c10::elementSize(batch.dtype), grain = divide_up(64 << 10, bytes);
  const char* source = static_cast<const char*>(batch.values);
  char* out = static_cast<char*>(output);
  in_parallel(offsets.total, grain, [=](int64_t row, int64_t end) {
    for (int64_t item = offsets.find(row); row < end; ++item) {
      const int64_t count = lesser(offsets[item + 1], end) - row;
      if (count > 0)
        std::memcpy(out + (firsts[item] + row - offsets[item]) * bytes, source + row * bytes, count * bytes);
      row += count;
    }
  });
  if (offsets.total == total) return true;
  in_parallel(total, grain, [&](int64_t begin, int64_t end) {
    const char *marks = taken.data(), *stop = marks + end;
    for (const char* gap = std::find(marks + begin, stop, 0); gap < stop;) {
      const char* beyond = std::find(gap, stop, 1);
      std::memset(out + (gap - marks) * bytes, 0, (beyond - gap) * bytes);
      gap = std::find(beyond, stop, 0);
    }
  });
  return true;
}

}  // namespace ragged::cpu
