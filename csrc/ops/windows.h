// Operators that copy runs of rows into items whose offsets the caller gives. These go through the dispatcher.
#pragma once

#include "ops/operator.h"

namespace ragged::call {

Tensor take_windows(const Tensor& values, const Tensor& starts, const Tensor& offsets, std::optional<SymInt> total);
Tensor take_steps(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, const MaybeTensor& firsts,
                  int64_t step, std::optional<SymInt> total);
Tensor shift_items(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, SymInt shift,
                   const Scalar& value, std::optional<SymInt> total);

}  // namespace ragged::call
