// The tensor that users hold: it has the padded shape and no memory, and stands for the tensor `rows`.
//
// To autograd it is a view of the rows. So there is one history, that of the rows, and torch itself keeps the
// wrapper's up to date, whichever view a change went through.
#pragma once

#include <pybind11/pybind11.h>

namespace ragged {

// A new instance of `type`. `structure.form` has an entry for each of its leading dims: a size, or None for the rows'
// next dim. If `form` is None, it has the rows' own shape and memory. Without `follows`, it has no history yet.
pybind11::object wrap(pybind11::handle type, pybind11::handle rows, pybind11::handle structure, bool follows);

// The rows. If torch has given the wrapper a history of its own, as it does to the output of a custom Function, they
// take it over first.
pybind11::object unwrap(pybind11::handle wrapper);

// Makes the wrapper a view of its rows, and drops any history of its own.
void follow_rows(pybind11::handle wrapper);

bool is_following(pybind11::handle wrapper);

// The same memory and gradient, in a tensor that is no view to autograd.
pybind11::object own_history(pybind11::handle tensor);

}  // namespace ragged
