// Kernels on the entries of sparse tensors, a thread to an element.
#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {
namespace sparse {

// Never out of range, so that no stray access follows a failed assert. No size is 0 where there are entries.
RAGGED_DEVICE int64_t checked_index(const Axis& axis, int64_t entry) {
  const int64_t index = axis.indices[entry];
  RAGGED_ASSERT(within(index, axis.size), "a sparse index is out of range");
  return clamp(index, 0, axis.size - 1);
}

// The entries share the check of the compressed indices among them.
RAGGED_DEVICE void check_rows(const Entries& entries, int64_t entry) {
  if (!entries.rows.starts.data) return;
  for (int64_t i = entry; i <= entries.rows.items; i += entries.count) {
    RAGGED_ASSERT(entries.rows.valid(i), "compressed indices must rise from 0 to the number of entries");
  }
}

RAGGED_DEVICE int64_t key_of(const Entries& entries, int64_t entry) {
  int64_t key = entries.rows.starts.data ? entries.rows.find(entry) * entries.row_weight : 0;
  for (int64_t d = 0; d < entries.dims; ++d) key += checked_index(entries.axes[d], entry) * entries.axes[d].weight;
  return key;
}

bool keys(const Entries& entries, int64_t* out) {
  for_each(entries.count, [=] RAGGED_LAMBDA(int64_t entry) {
    check_rows(entries, entry);
    out[entry] = key_of(entries, entry);
  });
  return true;
}

template <class T>
void gather_typed(const Entries& entries, const Gather& gather) {
  for_each(entries.count * gather.width, [=] RAGGED_LAMBDA(int64_t i) {
    const int64_t entry = gather.width == 1 ? i : i / gather.width, column = i - entry * gather.width;
    if (column == 0) check_rows(entries, entry);
    const T element = static_cast<const T*>(gather.table)[key_of(entries, entry) + column * gather.table_stride];
    static_cast<T*>(gather.out)[i] =
        gather.values ? product(static_cast<const T*>(gather.values)[i], element) : element;
  });
}

bool gather(const Entries& entries, const Gather& gather) {
  with_product_type(gather.dtype, [&](auto zero) { gather_typed<decltype(zero)>(entries, gather); });
  return true;
}

bool copy_indices(const Entries& entries, void* out) {
  for_each(entries.count, [=] RAGGED_LAMBDA(int64_t entry) {
    check_rows(entries, entry);
    for (int64_t d = 0; d < entries.dims; ++d) {
      const int64_t index = checked_index(entries.axes[d], entry);
      if (entries.axes[d].indices.narrow) {
        static_cast<int32_t*>(out)[d * entries.count + entry] = static_cast<int32_t>(index);
      } else {
        static_cast<int64_t*>(out)[d * entries.count + entry] = index;
      }
    }
  });
  return true;
}

bool match(const int64_t* a, int64_t a_count, const int64_t* b, int64_t b_count, int64_t* partners) {
  const Offsets sorted{{b}, b_count, 0};
  for_each(greater(a_count, b_count), [=] RAGGED_LAMBDA(int64_t i) {
    RAGGED_ASSERT((i + 1 >= a_count || a[i] < a[i + 1]) && (i + 1 >= b_count || b[i] < b[i + 1]),
                  "sparse entries must be sorted and distinct");
    if (i >= a_count) return;
    const int64_t j = sorted.find(a[i]);
    partners[i] = b[j] == a[i] ? j : -1;
  });
  return true;
}

}  // namespace sparse

SparseKernels sparse_kernels() {
  return {sparse::keys, sparse::gather, sparse::copy_indices, sparse::match};
}

}  // namespace ragged::RAGGED_GRID
