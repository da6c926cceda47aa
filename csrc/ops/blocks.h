// The table of sizes of items that differ in several dims.
#pragma once

#include "core/checks.h"

namespace ragged {

// Where each item starts among the flattened rows: the running sum of the products of `sizes`, of shape (B, dims).
Tensor block_offsets(const char* op, const Tensor& sizes);

}  // namespace ragged
