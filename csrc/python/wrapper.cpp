#include "python/wrapper.h"

#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "core/memory.h"
#include "ops/autograd.h"

namespace ragged {
namespace {

namespace py = pybind11;

const Tensor& tensor_of(py::handle object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "expected a tensor, but got ", Py_TYPE(object.ptr())->tp_name, ".");
  return THPVariable_Unpack(object.ptr());
}

py::object wrapper_of(py::handle type, const Tensor& data, const Shape& shape) {
  // As Tensor._make_wrapper_subclass does. With the nested key, autograd fills in a missing gradient by zeros_like, and
  // not with dense zeros.
  const at::Device device = data.device();
  SymInt bytes = static_cast<int64_t>(data.itemsize());
  for (const SymInt& size : shape) bytes *= size;
  c10::Storage storage(c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(nullptr, device),
                       c10::GetAllocator(c10::kMeta), /*resizable=*/true);
  storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();  // or apply_ and to_dlpack would read from null
  const auto keys = c10::DispatchKeySet(c10::computeDispatchKey(data.scalar_type(), at::kStrided, device)) |
                    c10::DispatchKeySet(c10::DispatchKey::NestedTensor);
  const Tensor wrapper = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, data.dtype());
  c10::TensorImpl* impl = wrapper.unsafeGetTensorImpl();
  impl->generic_set_sizes_contiguous(c10::SymIntArrayRef(shape));
  impl->set_python_dispatch(true);
  // A change to the data is a change to the wrapper, for the check of saved tensors.
  if (!data.is_inference() && !wrapper.is_inference())
    impl->set_version_counter(data.unsafeGetTensorImpl()->version_counter());

  auto result =
      py::reinterpret_steal<py::object>(THPVariable_Wrap(wrapper, reinterpret_cast<PyTypeObject*>(type.ptr())));
  if (!result) throw py::error_already_set();
  return result;
}

SymInt size_from(py::handle size) {
  return PyLong_CheckExact(size.ptr()) ? SymInt(size.cast<int64_t>()) : size.cast<SymInt>();
}

}  // namespace

py::object link_history(py::handle source, py::handle target, py::object derivative) {
  const auto function = std::make_shared<c10::SafePyObject>(derivative.release().ptr(), getPyInterpreter());
  record("RaggedBackward", tensor_of(source), tensor_of(target), {}, [function](const Backward& b) {
    py::gil_scoped_acquire gil;
    return Tensors{tensor_of(py::handle(function->ptr(getPyInterpreter()))(b.grad))};
  });
  return py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(tensor_of(target).grad_fn()));
}

py::object new_wrapper(py::handle type, py::handle data_object, py::handle offsets, py::handle max_length,
                       int64_t dim) {
  const Tensor& data = tensor_of(data_object);
  TORCH_CHECK(dim >= 1 && dim <= data.dim(), "the ragged dim must be from 1 to ", data.dim(), ", but is ", dim, ".");
  Shape shape = shape_of({tensor_of(offsets).sym_size(0) - 1}, data, 0);
  shape[dim] = size_from(max_length);
  const py::object result = wrapper_of(type, data, shape);
  static const py::handle kNames[] = {PyUnicode_InternFromString("_data"), PyUnicode_InternFromString("_offsets"),
                                      PyUnicode_InternFromString("_dim")};
  py::setattr(result, kNames[0], data_object);
  py::setattr(result, kNames[1], offsets);
  py::setattr(result, kNames[2], py::int_(dim));
  return result;
}

py::object new_shaped_wrapper(py::handle type, py::handle data, py::iterable sizes) {
  Shape shape;
  for (const py::handle size : sizes) shape.push_back(size_from(size));
  return wrapper_of(type, tensor_of(data), shape);
}

}  // namespace ragged
