// The checks of tensors that are joined.
#pragma once

#include "core/checks.h"

namespace ragged {

// The shape and options of tensors side by side.
struct Joined {
  Shape shape;
  at::TensorOptions options;
  int64_t dim;
};

Joined check_items(const char* op, at::TensorList tensors, int64_t dim, bool skip_placeholders);

std::vector<SymInt> sizes_along(at::TensorList tensors, int64_t dim);

}  // namespace ragged
