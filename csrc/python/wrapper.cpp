#include "python/wrapper.h"

#include <ATen/Context.h>
#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/python_variable.h>

#include "core/memory.h"
#include "ops/autograd.h"

namespace ragged {
namespace {

namespace py = pybind11;
namespace autograd = torch::autograd;
using Held = std::shared_ptr<c10::SafePyObject>;  // may be copied and dropped without the GIL

constexpr const char* kWrapNode = "WrapBackward";

struct Names {
  py::handle rows = PyUnicode_InternFromString("_rows");
  py::handle structure = PyUnicode_InternFromString("_structure");
  py::handle form = PyUnicode_InternFromString("form");
};

const Names& names() {
  static const Names interned;
  return interned;
}

Held hold(py::handle object) {
  return std::make_shared<c10::SafePyObject>(object.inc_ref().ptr(), getPyInterpreter());
}

py::handle held(const Held& object) {
  return object->ptr(getPyInterpreter());
}

const Tensor& tensor_of(py::handle object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "expected a tensor, but got ", Py_TYPE(object.ptr())->tp_name, ".");
  return THPVariable_Unpack(object.ptr());
}

py::object object_of(const Tensor& tensor, py::handle type = THPVariableClass) {
  PyObject* object = type.ptr() == THPVariableClass
                         ? THPVariable_Wrap(tensor)
                         : THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(type.ptr()));
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

Shape shape_for(const Tensor& rows, py::handle form) {
  const auto sizes = rows.sym_sizes();
  if (form.is_none()) return Shape(sizes.begin(), sizes.end());
  Shape shape;
  size_t next = 1;
  for (const py::handle size : py::reinterpret_borrow<py::tuple>(form)) {
    TORCH_CHECK(next + size.is_none() <= sizes.size(), "rows of shape ", sizes, " do not fit the structure.");
    shape.push_back(size.is_none()                  ? sizes[next++]
                    : PyLong_CheckExact(size.ptr()) ? SymInt(size.cast<int64_t>())
                                                    : size.cast<SymInt>());
  }
  shape.append(sizes.begin() + lesser(next, sizes.size()), sizes.end());
  return shape;
}

// As Tensor._make_wrapper_subclass does.
Tensor shell(const Tensor& rows, c10::SymIntArrayRef shape, bool dense, bool nested) {
  const at::Device device = rows.device();
  const bool is_rocm = device.is_cuda() && at::Context::hasROCM();
  TORCH_CHECK(device.is_cpu() || device.is_meta() || (device.is_cuda() && !is_rocm),
              "A RaggedTensor runs on the CPU and on NVIDIA GPUs, and cannot move to ", device,
              is_rocm ? " (ROCm)" : "", ". Move to_padded_tensor() or values() there instead.");
  c10::DispatchKeySet keys(c10::computeDispatchKey(rows.scalar_type(), at::kStrided, device));
  // With the nested key, autograd fills in a missing gradient by zeros_like, and not with dense zeros.
  if (nested) keys = keys.add(c10::DispatchKey::NestedTensor);
  const bool shares =
      dense && rows.has_storage() && !rows.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks);
  c10::Storage storage = shares ? rows.storage() : c10::Storage();
  if (!shares) {
    SymInt bytes = static_cast<int64_t>(rows.itemsize());
    for (const SymInt& size : shape) bytes *= size;
    storage = c10::Storage(c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(nullptr, device),
                           c10::GetAllocator(c10::kMeta), /*resizable=*/true);
    storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();  // or apply_ and to_dlpack would read from null
  }
  const Tensor wrapper = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, rows.dtype());
  c10::TensorImpl* impl = wrapper.unsafeGetTensorImpl();
  if (shares) {
    impl->set_sizes_and_strides(rows.sizes(), rows.strides(), rows.storage_offset());
  } else {
    impl->generic_set_sizes_contiguous(shape);
  }
  impl->set_python_dispatch(true);
  if (!rows.is_inference() && !wrapper.is_inference())
    impl->set_version_counter(rows.unsafeGetTensorImpl()->version_counter());
  return wrapper;
}

// What it takes to wrap other rows in the same way.
struct Recipe {
  Held type;
  Held structure;

  static Recipe of(py::handle wrapper) {
    return {hold(py::type::handle_of(wrapper)), hold(wrapper.attr(names().structure))};
  }

  // Runs the class's method `name` on a tensor and the structure.
  Derivative derivative(const char* name) const {
    return [*this, name](const Backward& b) {
      py::gil_scoped_acquire gil;
      return Tensors{tensor_of(held(type).attr(name)(object_of(b.grad), held(structure)))};
    };
  }
};

// Autograd calls this on a view's base to make the view's node, whenever the base has changed.
class WrapAgain final : public autograd::ViewFunc {
 public:
  WrapAgain(Recipe recipe, Tensor base, Tensor rows, c10::SymIntArrayRef shape, bool dense)
      : recipe_(std::move(recipe)), base_(std::move(base)), rows_(std::move(rows)), shape_(shape), dense_(dense) {}

  // The base is the original one. Autograd holds a lock here, so this must not wait for the GIL.
  Tensor operator()(const Tensor& base) const override {
    if (!base.is_same(base_)) return (*clone_and_set(std::nullopt, std::nullopt))(base);
    Tensor wrapper = shell(rows_, shape_, dense_, !dense_);
    record(kWrapNode, rows_, wrapper, {}, recipe_.derivative("_rows_of_gradient"));
    return wrapper;
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>>, std::optional<Tensors>) const override;

 private:
  Recipe recipe_;
  Tensor base_;
  Tensor rows_;
  Shape shape_;
  bool dense_;
};

// The same on any tensor that is laid out like the base, such as its gradient. It goes into the base's history, so it
// holds neither the base nor the rows.
class WrapOther final : public autograd::ViewFunc {
 public:
  using Replay = std::function<Tensor(const Tensor&)>;
  WrapOther(Recipe recipe, Replay rows_from) : recipe_(std::move(recipe)), rows_from_(std::move(rows_from)) {}

  Tensor operator()(const Tensor& base) const override {
    const Tensor rows = rows_from_(base);
    py::gil_scoped_acquire gil;
    return tensor_of(wrap(held(recipe_.type), object_of(rows), held(recipe_.structure), true));
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>>, std::optional<Tensors>) const override {
    return std::make_unique<WrapOther>(recipe_, rows_from_);
  }

 private:
  Recipe recipe_;
  Replay rows_from_;
};

std::unique_ptr<autograd::ViewFunc> WrapAgain::clone_and_set(std::optional<std::vector<SymInt>>,
                                                             std::optional<Tensors>) const {
  if (rows_.is_same(base_)) return std::make_unique<WrapOther>(recipe_, [](const Tensor& base) { return base; });
  const autograd::ViewInfo& view = autograd::impl::get_view_autograd_meta(rows_)->get_backward_view();
  if (view.has_view_fn()) {
    const std::shared_ptr<ViewFunc> replay = view.view_fn().clone_and_set();
    return std::make_unique<WrapOther>(recipe_, [replay](const Tensor& base) { return (*replay)(base); });
  }
  return std::make_unique<WrapOther>(
      recipe_, [sizes = rows_.sym_sizes().vec(), strides = rows_.sym_strides().vec(),
                offset = rows_.sym_storage_offset() - base_.sym_storage_offset()](const Tensor& base) {
        return base.as_strided_symint(sizes, strides, base.sym_storage_offset() + offset);
      });
}

// torch.func would take a subclass with a history for a plain tensor. Its transforms see the rows alone.
bool can_follow(const Tensor& wrapper, const Tensor& rows) {
  return !wrapper.is_inference() && !rows.is_inference() && !rows.key_set().has_any(c10::functorch_transforms_ks) &&
         !rows.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) &&
         autograd::isDifferentiableType(rows.scalar_type());
}

void follow(const Tensor& wrapper, const Tensor& rows, py::handle type, py::handle structure) {
  if (!can_follow(wrapper, rows)) return;
  const bool is_own_leaf = rows.is_view() && rows.requires_grad() && !rows._base().requires_grad();
  const Tensor base = rows.is_view() && !is_own_leaf ? Tensor(rows._base()) : rows;
  auto again = std::make_unique<WrapAgain>(Recipe{hold(type), hold(structure)}, base, rows, wrapper.sym_sizes(),
                                           structure.attr(names().form).is_none());
  const auto no_way_back = [](const Tensor&) -> Tensor {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "a RaggedTensor cannot be turned back into the tensor that it is a view of.");
  };
  c10::TensorImpl* impl = wrapper.unsafeGetTensorImpl();
  impl->set_version_counter(rows.unsafeGetTensorImpl()->version_counter());
  auto meta = std::make_unique<autograd::DifferentiableViewMeta>(
      impl, autograd::ViewInfo(base, std::move(again), no_way_back), std::nullopt, /*shared_view_info=*/false);
  meta->set_attr_version(meta->get_attr_version() - 1);  // so the node is made if it is ever asked for
  impl->set_autograd_meta(std::move(meta));
}

// A custom Function marks each view that it returns, even if it has no gradient.
bool is_view_of_rows(const Tensor& wrapper) {
  const auto* view = autograd::impl::get_view_autograd_meta(wrapper);
  if (!view || !view->has_bw_view() || view->get_creation_meta() != autograd::CreationMeta::DEFAULT) return false;
  const autograd::ViewInfo& info = view->get_backward_view();
  return info.has_view_fn() && dynamic_cast<const WrapAgain*>(&info.view_fn());
}

bool has_own_history(const Tensor& wrapper) {
  const autograd::AutogradMeta* meta = autograd::impl::get_autograd_meta(wrapper);
  if (!meta || !is_view_of_rows(wrapper)) return meta && meta->requires_grad();
  return meta->requires_grad_ || (meta->grad_fn_ && meta->grad_fn_->name() != kWrapNode);
}

}  // namespace

py::object wrap(py::handle type, py::handle rows_object, py::handle structure, bool follows) {
  const Tensor& rows = tensor_of(rows_object);
  const py::object form = structure.attr(names().form);
  const Tensor wrapper = shell(rows, shape_for(rows, form), form.is_none(), !form.is_none() || !follows);
  if (follows) follow(wrapper, rows, type, structure);
  const py::object result = object_of(wrapper, type);
  py::setattr(result, names().rows, rows_object);
  py::setattr(result, names().structure, structure);
  return result;
}

void follow_rows(py::handle wrapper) {
  follow(tensor_of(wrapper), tensor_of(wrapper.attr(names().rows)), py::type::handle_of(wrapper),
         wrapper.attr(names().structure));
}

bool is_following(py::handle wrapper) {
  return !has_own_history(tensor_of(wrapper));
}

py::object unwrap(py::handle object) {
  const Tensor& wrapper = tensor_of(object);
  py::object rows = object.attr(names().rows);
  if (has_own_history(wrapper)) {
    const c10::InferenceMode ordinary(false);  // and with gradients
    const Tensor adopted = tensor_of(rows).detach();
    record("UnwrapBackward", wrapper, adopted, {}, Recipe::of(object).derivative("_gradient_of_rows"));
    py::setattr(object, names().rows, rows = object_of(adopted));
    follow_rows(object);
  } else if (!is_view_of_rows(wrapper) && can_follow(wrapper, tensor_of(rows))) {
    follow_rows(object);
  }
  return rows;
}

py::object own_history(py::handle object) {
  const Tensor& view = tensor_of(object);
  if (!view.is_view() || view.key_set().has_any(c10::python_ks) || !can_follow(view, view) ||
      view._fw_grad(0).defined())
    return py::reinterpret_borrow<py::object>(object);
  const Tensor result = view.detach();
  if (needs_history(view)) record("AliasBackward", view, result, {}, [](const Backward& b) { return Tensors{b.grad}; });
  return object_of(result);
}

}  // namespace ragged
