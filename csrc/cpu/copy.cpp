// The CPU driver of the copy engine.
#include <algorithm>
#include <cstring>

#include "cpu/kernels.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ragged::cpu {
namespace {

constexpr int64_t kGrainBytes = 64 << 10;
// Finding a row can cost as much as copying this many bytes.
constexpr int64_t kRowCostBytes = 12;
// An output this large leaves the caches before anything reads it.
constexpr int64_t kStreamedOutputBytes = 16 << 20;
constexpr int64_t kStreamedRunBytes = 256;
constexpr int64_t kShortLineBytes = 512;
constexpr int64_t kBlockBytes = 8 << 10;

// A copy of a known width compiles to one load and one store, at any alignment.
template <int64_t kBytes>
C10_ALWAYS_INLINE void copy_strided(char* out, const char* source, int64_t count, int64_t stride) {
  if (stride == 0) {
    char element[kBytes];
    std::memcpy(element, source, kBytes);
    for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * kBytes, element, kBytes);
    return;
  }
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

// Writes past the caches, which spares reading what is about to be overwritten.
void stream_bytes(char* out, const char* source, int64_t bytes) {
#ifdef __SSE2__
  const int64_t head = -reinterpret_cast<uintptr_t>(out) % 64, end = bytes - (bytes - head) % 64;
  if (head) std::memcpy(out, source, head);
  for (int64_t i = head; i < end; i += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(out + i),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i)));
  }
  if (end < bytes) std::memcpy(out + end, source + end, bytes - end);
#else
  std::memcpy(out, source, bytes);
#endif
}

class Writer {
 public:
  explicit Writer(const Output& output)
      : element_bytes(output.element_bytes),
        row_elements(output.row_elements),
        row_bytes(element_bytes * row_elements),
        streams_(output.rows * row_bytes >= kStreamedOutputBytes),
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
      if (streams_ && run.rows * width >= kStreamedRunBytes) return stream_bytes(out, run.source, run.rows * width);
      copy_bytes(out, run.source, run.rows * width);
    } else if constexpr (kRowBytes != 0) {
      copy_strided<kRowBytes>(out, run.source, run.rows, run.row_stride);
    } else if (streams_ && width >= kStreamedRunBytes) {
      for (int64_t i = 0; i < run.rows; ++i) stream_bytes(out + i * width, run.source + i * run.row_stride, width);
    } else {
      for (int64_t i = 0; i < run.rows; ++i) copy_bytes(out + i * width, run.source + i * run.row_stride, width);
    }
  }

  // The same run in each of `lines` lines.
  C10_NOINLINE void write_lines(char* out, Run run, int64_t lines, int64_t line_bytes, int64_t stride) const {
    const int64_t bytes = run.rows * row_bytes;
    const bool dense =
        !run.source || (run.element_stride == element_bytes && (run.rows == 1 || run.row_stride == row_bytes));
    const char* source = run.source ? run.source : fill_;
    if (!run.source) stride = 0;
    const auto each_line = [=](const auto& copy) {
      for (int64_t i = 0; i < lines; ++i) copy(out + i * line_bytes, source + i * stride);
    };
    if (!dense || bytes > 32) {
      each_line([&](char* to, const char* from) {
        write_rows<0>(to, {run.source ? from : nullptr, run.rows, run.row_stride, run.element_stride});
      });
    } else if (bytes == 4) {
      each_line([](char* to, const char* from) { std::memcpy(to, from, 4); });
    } else {
      each_line([=](char* to, const char* from) { copy_bytes(to, from, bytes); });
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
      case 1:
        return copy_strided<1>(out, source, count, stride);
      case 2:
        return copy_strided<2>(out, source, count, stride);
      case 4:
        return copy_strided<4>(out, source, count, stride);
      case 8:
        return copy_strided<8>(out, source, count, stride);
      default:
        return copy_strided<16>(out, source, count, stride);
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
  const bool streams_;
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

// Short lines go a block at a time, column by column, so that the plan is asked once per block and not per line.
template <class P>
void write_short_lines(const P& plan, const Writer& writer, char* data, int64_t line, int64_t end) {
  const auto groups = plan.groups();
  const int64_t rows = plan.line_rows(), line_bytes = rows * writer.row_bytes;
  while (line < end) {
    Place place = groups.find(line * rows);
    const int64_t lines = std::min({plan.lines_alike(place), end - line, kBlockBytes / line_bytes});
    for (int64_t row = line * rows; row < (line + 1) * rows;) {
      while (place.end <= row) place = groups.next(place);
      const Run run = plan.run(place, row - place.begin).first(place.end - row);
      writer.write_lines(data + row * writer.row_bytes, run, lines, line_bytes, plan.line_stride(place));
      row += run.rows;
    }
    line += lines;
  }
}

template <class P>
void write_whole_rows(const P& plan, const Writer& writer, char* data, int64_t first, int64_t last) {
  if (first == last) return;
  switch (writer.row_bytes) {
    case 1:
      return write_rows<1>(plan, writer, data, first, last);
    case 2:
      return write_rows<2>(plan, writer, data, first, last);
    case 4:
      return write_rows<4>(plan, writer, data, first, last);
    case 8:
      return write_rows<8>(plan, writer, data, first, last);
    default:
      return write_rows<0>(plan, writer, data, first, last);
  }
}

template <class P, class = void>
constexpr bool kHasLines = false;
template <class P>
constexpr bool kHasLines<P, std::void_t<decltype(&P::line_rows)>> = true;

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
  if constexpr (kHasLines<P>) {
    const int64_t rows = plan.line_rows(), first_line = divide_up(first, rows), last_line = last / rows;
    if (rows * writer.row_bytes <= kShortLineBytes && first_line < last_line) {
      write_whole_rows(plan, writer, output.data, first, first_line * rows);
      write_short_lines(plan, writer, output.data, first_line, last_line);
      return write_whole_rows(plan, writer, output.data, last_line * rows, last);
    }
  }
  write_whole_rows(plan, writer, output.data, first, last);
}

void copy(const Plan& any_plan, const Output& output) {
  const int64_t grain = kGrainBytes / (output.element_bytes + kRowCostBytes / output.row_elements);
  in_parallel(output.rows * output.row_elements, grain, [&](int64_t begin, int64_t end) {
    std::visit([&](const auto& plan) { write_share(plan, output, begin, end); }, any_plan);
#ifdef __SSE2__
    _mm_sfence();  // streamed stores are not ordered with the end of the thread's work
#endif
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
