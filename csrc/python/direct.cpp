#include "python/direct.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/autograd/python_variable.h>

namespace ragged {
namespace {

namespace py = pybind11;
using c10::IValue;
using c10::TypeKind;

using ListCall = torch::jit::Stack (*)(const c10::OperatorHandle&, at::TensorList, const torch::jit::Stack&);

struct Direct {
  c10::OperatorHandle op;
  ListCall on_list;
  py::object general;
};

std::optional<int64_t> plain_int(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow ? std::nullopt : std::optional(value);
}

const at::Tensor* plain_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ? &THPVariable_Unpack(object) : nullptr;
}

bool is_sequence(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_Check(object);
}

template <class T, class Parse>
std::optional<IValue> plain_list(PyObject* object, const Parse& parse) {
  if (!is_sequence(object)) return std::nullopt;
  c10::List<T> list;
  list.reserve(PySequence_Fast_GET_SIZE(object));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    const auto element = parse(PySequence_Fast_GET_ITEM(object, i));
    if (!element) return std::nullopt;
    list.push_back(*element);
  }
  return IValue(std::move(list));
}

std::optional<IValue> plain_argument(PyObject* object, const c10::Type& type) {
  const auto when = [](bool plain, const auto& read) { return plain ? std::optional<IValue>(read()) : std::nullopt; };
  switch (type.kind()) {
    case TypeKind::OptionalType:
      return object == Py_None ? std::optional(IValue()) : plain_argument(object, *type.containedTypes()[0]);
    case TypeKind::TensorType:
      return when(plain_tensor(object), [&] { return THPVariable_Unpack(object); });
    case TypeKind::ListType:
      if (type.containedTypes()[0]->kind() == TypeKind::TensorType) return plain_list<at::Tensor>(object, plain_tensor);
      return plain_list<int64_t>(object, plain_int);
    case TypeKind::NumberType:
      if (PyFloat_CheckExact(object)) return IValue(PyFloat_AS_DOUBLE(object));
      [[fallthrough]];
    case TypeKind::IntType:
    case TypeKind::SymIntType: {
      const auto value = plain_int(object);
      return when(value.has_value(), [&] { return *value; });
    }
    case TypeKind::FloatType:
      return when(PyFloat_CheckExact(object), [&] { return PyFloat_AS_DOUBLE(object); });
    case TypeKind::BoolType:
      return when(PyBool_Check(object), [&] { return object == Py_True; });
    case TypeKind::StringType:
      return when(PyUnicode_CheckExact(object), [&] { return py::handle(object).cast<std::string>(); });
    case TypeKind::DeviceObjType:
      return when(THPDevice_Check(object), [&] { return reinterpret_cast<THPDevice*>(object)->device; });
    default:
      return std::nullopt;
  }
}

// The tensors of a Python list, without C++ references: taking and dropping one costs more than copying a small item.
class BorrowedTensors {
 public:
  // The tuple keeps the tensors alive if another thread changes the list.
  explicit BorrowedTensors(PyObject* list) : owner_(py::reinterpret_borrow<py::object>(list)) {
    tensors_.reserve(owner_.size());
    for (const py::handle item : owner_) {
      const at::Tensor* tensor = plain_tensor(item.ptr());
      if (!tensor) return;
      tensors_.emplace_back(
          c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(tensor->unsafeGetTensorImpl()));
    }
  }
  ~BorrowedTensors() {
    for (at::Tensor& tensor : tensors_) tensor.unsafeReleaseTensorImpl();
  }
  bool all_plain() const { return tensors_.size() == owner_.size(); }
  at::TensorList view() const { return tensors_; }

 private:
  py::tuple owner_;
  std::vector<at::Tensor> tensors_;
};

// The boxed convention would copy the list, so the operators on lists are called by their C++ signatures.
ListCall list_call(const std::string& name) {
  using at::Tensor, at::TensorList, c10::OperatorHandle, torch::jit::Stack;
  if (name == "ragged::cat") {
    return [](const OperatorHandle& op, TensorList tensors, const Stack& rest) -> Stack {
      return {op.typed<Tensor(TensorList, int64_t)>().call(tensors, rest[0].toInt())};
    };
  }
  if (name == "ragged::nested_tensor") {
    return [](const OperatorHandle& op, TensorList tensors, const Stack& rest) -> Stack {
      const auto [values, offsets] =
          op.typed<std::tuple<Tensor, Tensor>(TensorList, std::optional<at::Device>, bool)>().call(
              tensors, rest[0].toOptional<at::Device>(), rest[1].toBool());
      return {values, offsets};
    };
  }
  if (name == "ragged::pad_sequence") {
    return [](const OperatorHandle& op, TensorList tensors, const Stack& rest) -> Stack {
      return {op.typed<Tensor(TensorList, bool, const at::Scalar&, std::string_view)>().call(
          tensors, rest[0].toBool(), rest[1].toScalar(), rest[2].toStringView())};
    };
  }
  return nullptr;
}

PyObject* call(PyObject* self, PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const Direct& direct = *static_cast<const Direct*>(PyCapsule_GetPointer(self, nullptr));
  const auto& parameters = direct.op.schema().arguments();
  const auto call_general = [&] { return PyObject_Vectorcall(direct.general.ptr(), args, positional, keywords); };
  const size_t count = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  if (count != parameters.size() || at::impl::torch_function_mode_enabled()) return call_general();
  torch::jit::Stack stack;
  stack.reserve(count + 3);
  std::optional<BorrowedTensors> list;
  if (direct.on_list && (positional == 0 || !is_sequence(args[0]) || !list.emplace(args[0]).all_plain()))
    return call_general();
  for (size_t i = list.has_value(); i < count; ++i) {
    auto argument = plain_argument(args[i], *parameters[i].real_type());
    const Py_ssize_t keyword = static_cast<Py_ssize_t>(i) - positional;
    const bool in_place = keyword < 0 || PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, keyword),
                                                                          parameters[i].name().c_str()) == 0;
    if (!argument || !in_place) return call_general();
    stack.push_back(std::move(*argument));
  }
  // Dropping a tensor's last C++ reference takes the GIL, so that waits until the GIL is back.
  const torch::jit::Stack held = stack;
  {
    py::gil_scoped_release released;
    if (list) {
      stack = direct.on_list(direct.op, list->view(), held);
    } else {
      direct.op.callBoxed(stack);
    }
  }
  if (stack.size() == 1) return THPVariable_Wrap(std::move(stack[0]).toTensor());
  py::tuple results(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) results[i] = py::cast(std::move(stack[i]).toTensor());
  return results.release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace

py::object direct_call(const std::string& name, const std::string& overload, py::object general) {
  static PyMethodDef method{"direct_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  const py::capsule state(new Direct{op, list_call(name), std::move(general)},
                          [](void* direct) { delete static_cast<Direct*>(direct); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, state.ptr()));
}

}  // namespace ragged
