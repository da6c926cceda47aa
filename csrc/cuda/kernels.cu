#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {

void check(Offsets offsets, Limits limits, int32_t* narrowed) {
  for_each(offsets.items + 1, [=] RAGGED_LAMBDA(int64_t i) {
    check_item(offsets, i, limits);
    if (narrowed) narrowed[i] = static_cast<int32_t>(offsets[i]);
  });
}

const Kernels& kernels() {
  static const Kernels table = [] {
    Kernels all{copy_kernels(), sparse_kernels(), {}, {}};
    all.items.reduce = reduce;
    all.items.reduce_backward = reduce_backward;
    all.items.softmax = softmax;
    all.items.softmax_backward = softmax_backward;
    all.items.cumsum = cumsum;
    all.items.sort = sort;
    all.items.gather_elements = gather_elements;
    all.items.scatter_add = scatter_add;
    all.items.check = check;
    all.attention.weigh = weigh;
    return all;
  }();
  return table;
}

}  // namespace ragged::RAGGED_GRID
