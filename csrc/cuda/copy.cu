// The CUDA driver of the copy engine. A thread writes the output in aligned chunks of 16 bytes, and a warp's chunks
// are adjacent. A thread asks the plan again only when it leaves the stretch that it last found.
#include "cuda/elements.h"

namespace ragged::RAGGED_GRID {
namespace copying {

using Chunk = Packet<uint64_t, 2>;

constexpr int kChunksPerThread = 4;  // in one tile

// Output elements before `end` that are read at equal steps, from element `begin` on.
struct Stretch {
  const char* source;  // null for the fill value
  int64_t stride;
  int64_t begin;
  int64_t end;
};

template <class Word, class P>
struct CopyThread {
  static constexpr int64_t kBytes = sizeof(Word);
  static constexpr int kWords = sizeof(Chunk) / sizeof(Word);
  static constexpr int64_t kStep = kWarp * kWords;
  static constexpr int64_t kTile = kStep * kChunksPerThread;

  P plan;
  Output output;

  RAGGED_DEVICE Stretch find(int64_t element, Place& place) const {
    const int64_t width = output.row_elements;
    const int64_t row = width == 1 ? element : element / width;
    if (row >= place.end) place = plan.groups().find(row);
    const Run run = plan.run(place, row - place.begin).first(place.end - row);
    const int64_t begin = row * width;
    if (width == 1) return {run.source, run.row_stride, begin, begin + run.rows};
    const bool rows_adjoin = run.row_stride == run.element_stride * width;
    return {run.source, run.element_stride, begin, begin + (rows_adjoin ? run.rows : 1) * width};
  }

  RAGGED_DEVICE Word read(const Stretch& stretch, int64_t element) const {
    return load<Word>(stretch.source ? stretch.source + (element - stretch.begin) * stretch.stride : output.fill);
  }

  // Where the chunk at `element` can be loaded whole, if anywhere.
  RAGGED_DEVICE const char* aligned_source(const Stretch& stretch, int64_t element) const {
    if (!stretch.source) return output.fill;
    const char* source = stretch.source + (element - stretch.begin) * stretch.stride;
    return stretch.stride == kBytes && reinterpret_cast<uintptr_t>(source) % sizeof(Chunk) == 0 ? source : nullptr;
  }

  RAGGED_DEVICE void write_chunk(int64_t element, int64_t total, Stretch& stretch, Place& place) const {
    char* out = output.data + element * kBytes;
    if (element >= stretch.end) stretch = find(element, place);
    if (element + kWords <= stretch.end) {
      if (const char* source = aligned_source(stretch, element)) return store(out, load<Chunk>(source));
      Word words[kWords];
      for (int i = 0; i < kWords; ++i) words[i] = read(stretch, element + i);
      Chunk chunk;
      memcpy(&chunk, words, sizeof(Chunk));
      return store(out, chunk);
    }
    for (int64_t i = element; i < lesser(element + kWords, total); ++i) {
      if (i >= stretch.end) stretch = find(i, place);
      store(output.data + i * kBytes, read(stretch, i));
    }
  }

  RAGGED_DEVICE void operator()(int64_t thread, int64_t threads) const {
    for (int64_t i = thread; i < plan.checks(); i += threads) {
      RAGGED_ASSERT(plan.valid(i), "offsets must rise from 0 to the number of rows, and each item must fit");
    }
    const int64_t total = output.rows * output.row_elements;
    Stretch stretch{};
    Place place{};
    for (int64_t first = thread / kWarp * kTile + thread % kWarp * kWords; first < total;
         first += threads / kWarp * kTile) {
      if (first >= stretch.end) stretch = find(first, place);
      const char* source = first + kTile - kStep + kWords <= stretch.end ? aligned_source(stretch, first) : nullptr;
      if (source) {
        // All loads come before the first store, so that they are in flight together.
        const int64_t step_bytes = stretch.source ? kStep * kBytes : 0;
        Chunk chunks[kChunksPerThread];
        for (int i = 0; i < kChunksPerThread; ++i) chunks[i] = load<Chunk>(source + i * step_bytes);
        for (int i = 0; i < kChunksPerThread; ++i) store(output.data + (first + i * kStep) * kBytes, chunks[i]);
        continue;
      }
      for (int64_t element = first; element < lesser(first + kTile, total); element += kStep) {
        write_chunk(element, total, stretch, place);
      }
    }
  }
};

template <class Word, class P>
void copy_words(const P& plan, const Output& output) {
  using Thread = CopyThread<Word, P>;
  static_assert(sizeof(Thread) <= 4096, "a kernel's parameters are limited to 4 KB");
  const int64_t tiles = divide_up(output.rows * output.row_elements, Thread::kTile);
  launch(greater(tiles, 1) * kWarp, Thread{plan, output});
}

void copy(const Plan& any_plan, const Output& output) {
  const auto by_width = [&](const auto& plan) {
    with_word(output.element_bytes, [&](auto zero) { copy_words<decltype(zero)>(plan, output); });
  };
  std::visit(by_width, any_plan);
}

bool invert(Indices permutation, int64_t count, int64_t* inverse) {
  for_each(count, [=] RAGGED_LAMBDA(int64_t i) {
    if (within(permutation[i], count)) inverse[permutation[i]] = i;
  });
  for_each(count, [=] RAGGED_LAMBDA(int64_t i) {
    RAGGED_ASSERT(within(permutation[i], count) && inverse[permutation[i]] == i, "indices must be a permutation");
  });
  return true;
}

}  // namespace copying

CopyKernels copy_kernels() {
  return {copying::copy, copying::invert};
}

}  // namespace ragged::RAGGED_GRID
