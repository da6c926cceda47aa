// How an operator is called and registered.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/autograd.h"

namespace ragged {

using MaybeTensor = std::optional<Tensor>;

// For an operator that may read sizes on the host. The compiler then keeps it out of CUDA graphs.
constexpr at::Tag kMayWait = at::Tag::cudagraph_unsafe;

template <auto* kernel, class Signature = std::remove_pointer_t<decltype(kernel)>>
class Operator;

// The operator whose one kernel, for all devices, is `kernel`.
template <auto* kernel, class Result, class... Args>
class Operator<kernel, Result(Args...)> {
 public:
  // `with_history` calls `below_autograd` and records the derivative.
  static void define(torch::Library& library, const char* schema, Result (*with_history)(Args...) = nullptr,
                     std::vector<at::Tag> tags = {}) {
    const std::string name(schema, std::strchr(schema, '('));
    tags.push_back(at::Tag::pt2_compliant_tag);
    library.def(schema, std::as_const(tags));
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(kernel)));
    auto autograd = with_history ? torch::CppFunction(with_history) : torch::CppFunction::makeFallthrough();
    library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd)));
    handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(("ragged::" + name).c_str(), "").typed<Result(Args...)>();
  }

  // Through the dispatcher, so that autograd and the compiler see the call.
  static Result call(Args... args) { return handle_->call(std::forward<Args>(args)...); }

  static Result below_autograd(Args... args) {
    at::AutoDispatchBelowADInplaceOrView guard;
    return call(std::forward<Args>(args)...);
  }

 private:
  static inline std::optional<c10::TypedOperatorHandle<Result(Args...)>> handle_;
};

// An operator made of other operators, which give it its derivative and its fake kernel.
template <class Kernel>
void define_composite(torch::Library& library, const char* schema, Kernel kernel) {
  library.def(schema, std::move(kernel), {at::Tag::pt2_compliant_tag});
}

inline MaybeTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

}  // namespace ragged
