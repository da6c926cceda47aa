#include "cuda/launch.h"

namespace ragged::RAGGED_GRID {

const Kernels& kernels() {
  static const Kernels table{copy_kernels(), sparse_kernels(), item_kernels()};
  return table;
}

}  // namespace ragged::RAGGED_GRID
