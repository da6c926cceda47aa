#include "python/lists.h"

#include <torch/csrc/autograd/python_variable.h>

#include "core/memory.h"

namespace ragged {

namespace py = pybind11;

// Nothing here runs Python code, so the lists cannot change meanwhile.
py::object read_token_lists(const py::list& items) {
  const int64_t count = items.size();
  const Tensor offsets = staging_table(count + 1, at::kCPU);
  int64_t* starts = offsets.mutable_data_ptr<int64_t>();
  int64_t longest = starts[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    PyObject* item = PyList_GET_ITEM(items.ptr(), i);
    if (!PyList_Check(item) && !PyTuple_Check(item)) return py::none();
    starts[i + 1] = starts[i] + PySequence_Fast_GET_SIZE(item);
    longest = greater(longest, PySequence_Fast_GET_SIZE(item));
  }
  if (longest == 0) return py::none();  // no number says what the dtype is
  const Tensor values = staging_table(starts[count], at::kCPU);
  int64_t* out = values.mutable_data_ptr<int64_t>();
  for (int64_t i = 0; i < count; ++i) {
    PyObject** numbers = PySequence_Fast_ITEMS(PyList_GET_ITEM(items.ptr(), i));
    for (int64_t j = 0, length = starts[i + 1] - starts[i]; j < length; ++j) {
      if (!PyLong_CheckExact(numbers[j])) return py::none();
      int overflow = 0;
      *out++ = PyLong_AsLongLongAndOverflow(numbers[j], &overflow);
      if (overflow) throw py::value_error(c10::str("nested_tensor: number ", j, " of item ", i, " overflows int64."));
    }
  }
  return py::make_tuple(values, offsets, longest);
}

}  // namespace ragged
