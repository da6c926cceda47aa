// The CPU driver of the copy engine.
#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"

namespace ragged::cpu {
namespace {

constexpr int64_t kGrainBytes = 64 << 10;
// Finding a row can cost as much as copying this many bytes.
constexpr int64_t kRowCostBytes = 12;

// A copy of a known width compiles to one load and one store, at any alignment.
template <int64_t kBytes>
C10_ALWAYS_INLINE void copy_strided(char* out, const char* source, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * kBytes, source + i * stride, kBytes);
}

// Copies between kBytes and twice as many bytes, as two pieces that may overlap.
template <int64_t kBytes>
C10_ALWAYS_INLINE void copy_ends(char* out, const char* source, int64_t bytes) {
  std::memcpy(out, source, kBytes);
  std::memcpy(out + bytes - kBytes, source + bytes - kBytes, kBytes);
}

C10_ALWAYS_INLINE void copy_bytes(char* out, const char* source, int64_t bytes) {
  if (bytes > 32) {
    std::memcpy(out, source, bytes);
  } else if (bytes >= 16) {
    copy_ends<16>(out, source, bytes);
  } else if (bytes >= 8) {
    copy_ends<8>(out, source, bytes);
  } else if (bytes >= 4) {
    copy_ends<4>(out, source, bytes);
  } else if (bytes >= 2) {
    copy_ends<2>(out, source, bytes);
  } else {
    *out = *source;
  }
}

class Writer {
 public:
  explicit Writer(const Output& output)
      : element_bytes(output.element_bytes),
        row_elements(output.row_elements),
        row_bytes(element_bytes * row_elements),
        one_byte_fill_(std::all_of(output.fill, output.fill + 16, [&](char byte) { return byte == output.fill[0]; })) {
    std::memcpy(fill_, output.fill, 16);
    std::memcpy(fill_ + 16, output.fill, 16);
  }

  C10_ALWAYS_INLINE void fill(char* out, int64_t bytes) const {
    if (bytes <= 32) return copy_bytes(out, fill_, bytes);
    fill_long(out, bytes);
  }

  // `count` elements of the run's first row, from element `first` on.
  void write_elements(char* out, const Run& run, int64_t first, int64_t count) const {
    if (!run.source) return fill(out, count * element_bytes);
    copy_elements(out, run.source + first * run.element_stride, count, run.element_stride);
  }

  // kRowBytes is the width of a row if that is one small element or a packed few, and else 0.
  template <int64_t kRowBytes>
  C10_ALWAYS_INLINE void write_rows(char* out, const Run& run) const {
    const int64_t width = kRowBytes ? kRowBytes : row_bytes;
    if (!run.source) {
      fill(out, run.rows * width);
    } else if (run.element_stride != element_bytes) {
      copy_strided_rows(out, run);
    } else if (run.rows == 1 || run.row_stride == width) {
      copy_bytes(out, run.source, run.rows * width);
    } else if constexpr (kRowBytes != 0) {
      copy_strided<kRowBytes>(out, run.source, run.rows, run.row_stride);
    } else {
      for (int64_t i = 0; i < run.rows; ++i) copy_bytes(out + i * width, run.source + i * run.row_stride, width);
    }
  }

  const int64_t element_bytes;
  const int64_t row_elements;
  const int64_t row_bytes;

 private:
  C10_NOINLINE void fill_long(char* out, int64_t bytes) const {
    if (one_byte_fill_) {
      std::memset(out, fill_[0], bytes);
      return;
    }
    char pattern[32];
    std::memcpy(pattern, fill_, 32);
    for (int64_t i = 0; i + 32 < bytes; i += 32) std::memcpy(out + i, pattern, 32);
    std::memcpy(out + bytes - 32, pattern, 32);
  }

  C10_NOINLINE void copy_elements(char* out, const char* source, int64_t count, int64_t stride) const {
    if (stride == element_bytes) return copy_bytes(out, source, count * stride);
    switch (element_bytes) {
      case 1: return stride ? copy_strided<1>(out, source, count, stride) : void(std::memset(out, *source, count));
      case 2: return copy_strided<2>(out, source, count, stride);
      case 4: return copy_strided<4>(out, source, count, stride);
      case 8: return copy_strided<8>(out, source, count, stride);
      default: return copy_strided<16>(out, source, count, stride);
    }
  }

  // Goes by tiles, so that a transposed source's cache lines are used up before they are evicted.
  C10_NOINLINE void copy_strided_rows(char* out, Run run) const {
    constexpr int64_t kTileRows = 32, kTileElements = 128;
    for (int64_t top = 0; top < run.rows; top += kTileRows) {
      for (int64_t left = 0; left < row_elements; left += kTileElements) {
        for (int64_t row = top; row < lesser(top + kTileRows, run.rows); ++row) {
          copy_elements(out + row * row_bytes + left * element_bytes,
                        run.source + row * run.row_stride + left * run.element_stride,
                        lesser(kTileElements, row_elements - left), run.element_stride);
        }
      }
    }
  }

  char fill_[32];
  const bool one_byte_fill_;
};

// The plan and the writer are copies: the compiler must assume that a store of bytes changes whatever is shared.
template <int64_t kRowBytes, class P>
void write_rows(const P plan, const Writer writer, char* data, int64_t row, int64_t end) {
  const auto groups = plan.groups();
  const int64_t width = kRowBytes ? kRowBytes : writer.row_bytes;
  for (Place place = groups.find(row);; place = groups.next(place)) {
    const int64_t stop = lesser(place.end, end);
    while (row < stop) {
      const Run run = plan.run(place, row - place.begin);
      if (kRowBytes && run.rows == 1 && run.element_stride == writer.element_bytes) {
        std::memcpy(data + row++ * width, run.source, kRowBytes);
        continue;
      }
      const Run part = run.first(stop - row);
      writer.write_rows<kRowBytes>(data + row * width, part);
      row += part.rows;
    }
    if (row == end) return;
  }
}

// Writes the elements [begin, end). A share may start or end within a row, so that one huge row is shared too.
template <class P>
void write_share(const P& plan, const Output& output, int64_t begin, int64_t end) {
  const Writer writer(output);
  const int64_t width = output.row_elements;
  const auto write_within_row = [&](int64_t from, int64_t to) {
    if (from == to) return;
    const Place place = plan.groups().find(from / width);
    const Run run = plan.run(place, from / width - place.begin);
    writer.write_elements(output.data + from * output.element_bytes, run, from % width, to - from);
  };
  const int64_t first = divide_up(begin, width), last = end / width;
  if (first > last) return write_within_row(begin, end);
  write_within_row(begin, first * width);
  write_within_row(last * width, end);
  if (first == last) return;
  switch (writer.row_bytes) {
    case 1: return write_rows<1>(plan, writer, output.data, first, last);
    case 2: return write_rows<2>(plan, writer, output.data, first, last);
    case 4: return write_rows<4>(plan, writer, output.data, first, last);
    case 8: return write_rows<8>(plan, writer, output.data, first, last);
    default: return write_rows<0>(plan, writer, output.data, first, last);
  }
}

void copy(const Plan& any_plan, const Output& output) {
  const int64_t grain = kGrainBytes / (output.element_bytes + kRowCostBytes / output.row_elements);
  in_parallel(output.rows * output.row_elements, grain, [&](int64_t begin, int64_t end) {
    std::visit([&](const auto& plan) { write_share(plan, output, begin, end); }, any_plan);
  });
}

bool invert(Indices permutation, int64_t count, int64_t* inverse) {
  std::fill_n(inverse, count, -1);
  for (int64_t i = 0; i < count; ++i) {
    if (!within(permutation[i], count) || inverse[permutation[i]] >= 0) return false;
    inverse[permutation[i]] = i;
  }
  return true;
}

}  // namespace

CopyKernels copy_kernels() {
  return {copy, invert};
}

}  // namespace ragged::cpu
