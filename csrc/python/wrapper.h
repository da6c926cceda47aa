// The steps of each RaggedTensor call that would cost several times as much in Python.
#pragma once

#include <pybind11/pybind11.h>

namespace ragged {

// Makes the tensor `target` a function of the tensor `source`, with the Python function `derivative`. Returns the node.
pybind11::object link_history(pybind11::handle source, pybind11::handle target, pybind11::object derivative);

// An instance of the tensor subclass `type` with the padded shape and no memory, which holds the other arguments.
pybind11::object new_wrapper(pybind11::handle type, pybind11::handle data, pybind11::handle offsets,
                             pybind11::handle max_length, int64_t dim);

// The same with any shape. The caller sets the attributes.
pybind11::object new_shaped_wrapper(pybind11::handle type, pybind11::handle data, pybind11::iterable sizes);

}  // namespace ragged
