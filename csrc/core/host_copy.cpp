#include "core/host_copy.h"

#include "core/kernels.h"

namespace ragged {
namespace {

struct HostCopy : c10::BackendMeta {
  HostCopy(const at::Tensor& tensor, at::Tensor given)
      : values(std::move(given)),
        counter(tensor.unsafeGetTensorImpl()->version_counter()),
        version(tensor._version()) {}

  // `tensor.data` has this copy too, but a counter of its own.
  bool holds_for(const at::Tensor& tensor) const {
    return !tensor.is_inference() && tensor._version() == version && counter.current_version() == version;
  }

  at::Tensor values;
  c10::VariableVersion counter;
  int64_t version;
};

}  // namespace

void set_host_copy(const at::Tensor& tensor, const at::Tensor& values) {
  TORCH_CHECK(values.is_cpu() && values.sizes() == tensor.sizes() && values.dtype() == tensor.dtype(),
              "a host copy must be on the CPU, with the shape and dtype of its tensor.");
  if (tensor.is_inference()) return;  // no version would show a change
  tensor.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<HostCopy>(tensor, values.contiguous()));
}

at::Tensor host_copy(const at::Tensor& tensor) {
  const auto* copy = dynamic_cast<const HostCopy*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  // A CUDA graph is replayed on other values.
  const bool holds = copy && copy->holds_for(tensor) && !is_capturing(tensor.device());
  return holds ? copy->values : at::Tensor();
}

at::Tensor read_on_host(const char* op, const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor.contiguous();
  if (at::Tensor copy = host_copy(tensor); copy.defined()) return copy;
  TORCH_CHECK(!is_capturing(tensor.device()), op, ": this call reads the items' sizes on the host, so a CUDA graph ",
              "cannot capture it. Pass the optional lengths if it has any, or call it outside the graph.");
  return tensor.cpu().contiguous();
}

}  // namespace ragged
