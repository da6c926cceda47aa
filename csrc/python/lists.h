#pragma once

#include <pybind11/pybind11.h>

namespace ragged {

// (values, offsets, longest length) for a list of lists of Python ints, and None for anything else.
pybind11::object read_token_lists(const pybind11::list& items);

}  // namespace ragged
