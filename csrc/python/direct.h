#pragma once

#include <pybind11/pybind11.h>

namespace ragged {

// A function that calls the operator `name` through the dispatcher. Given all arguments in order, it parses
// plain ones several times faster than torch.ops. All other calls go to `general`, the operator in torch.ops.
pybind11::object direct_call(const std::string& name, const std::string& overload, pybind11::object general);

}  // namespace ragged
