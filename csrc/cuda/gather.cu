// Taking elements of each item by index, and adding them back. A thread to an element.
#include "cuda/elements.h"

namespace ragged::RAGGED_GRID {
namespace gathering {

// The element of the batch that element `i` of the lookup means, or -1.
RAGGED_DEVICE int64_t looked_up(const Batch& batch, const Lookup& lookup, int64_t i) {
  const int64_t own_row = batch.width == 1 ? i : i / batch.width, item = lookup.offsets.find(own_row);
  const int64_t length = batch.offsets.length(item), row = lookup.row(lookup.per_element ? i : own_row, length);
  if (within(row, length)) return i + (batch.offsets[item] + row - own_row) * batch.width;
  RAGGED_ASSERT(lookup.bounds == Bounds::kSkip, "an index is out of range for its item");
  return -1;
}

template <class Word>
void gather_words(const Batch& batch, const Lookup& lookup, Word* out) {
  for_each(lookup.offsets.total * batch.width, [=] RAGGED_LAMBDA(int64_t i) {
    const int64_t place = looked_up(batch, lookup, i);
    out[i] = place < 0 ? Word{} : static_cast<const Word*>(batch.values)[place];
  });
}

// An element has `parts` real numbers.
template <class T>
void add_elements(const Batch& batch, const Lookup& lookup, int parts, T* out) {
  for_each(lookup.offsets.total * batch.width, [=] RAGGED_LAMBDA(int64_t i) {
    const int64_t place = looked_up(batch, lookup, i);
    for (int part = 0; part < parts && place >= 0; ++part)
      atomic_add(out + place * parts + part, static_cast<const T*>(batch.values)[i * parts + part]);
  });
}

}  // namespace gathering

bool gather_elements(const Batch& batch, const Lookup& lookup, void* out) {
  with_word(c10::elementSize(batch.dtype),
            [&](auto zero) { gathering::gather_words(batch, lookup, static_cast<decltype(zero)*>(out)); });
  return true;
}

bool scatter_add(const Batch& batch, const Lookup& lookup, void* out) {
  const int64_t bytes = batch.offsets.total * batch.width * c10::elementSize(batch.dtype);
  if (bytes > 0) clear(out, bytes);
  const bool is_complex = c10::isComplexType(batch.dtype);
  with_wide_float(c10::toRealValueType(batch.dtype), [&](auto zero) {
    gathering::add_elements(batch, lookup, is_complex ? 2 : 1, static_cast<decltype(zero)*>(out));
  });
  return true;
}

}  // namespace ragged::RAGGED_GRID
