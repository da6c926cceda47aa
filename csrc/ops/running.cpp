// cumprod and logcumsumexp within each item, by torch's kernels on buckets. Padding after an item cannot reach it.
#include <ATen/ops/cumprod_backward.h>

#include "ops/buckets.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

Tensor cumprod(const Tensor& values, const Tensor& offsets) {
  check_plain("cumprod", "values", values, 1);
  const Tensor factors = at::isIntegralType(values.scalar_type(), true) ? values.to(at::kLong) : values;
  return map_in_buckets("cumprod", offsets, {{factors, 1}},
                        [](const Tensors& parts, const Tensor&) { return parts[0].cumprod(1); });
}

Tensor cumprod_backward(const Tensor& grad, const Tensor& values, const Tensor& offsets) {
  check_plain("cumprod", "values", values, 1);
  check_like("cumprod", "grad", grad, values, values.sym_sizes());
  return map_in_buckets("cumprod", offsets, {{grad, 0}, {values, 1}}, [](const Tensors& parts, const Tensor&) {
    return at::cumprod_backward(parts[0], parts[1], 1, parts[1].cumprod(1));
  });
}

Tensor cumprod_with_history(const Tensor& values, const Tensor& offsets) {
  Tensor result = Operator<cumprod>::below_autograd(values, offsets);
  if (!needs_history(values)) return result;
  record("CumprodBackward", values, result, {values, offsets},
         [](const Backward& b) { return Tensors{Operator<cumprod_backward>::call(b.grad, b.saved[0], b.saved[1])}; });
  return result;
}

Tensor cumprod_backward_with_history(const Tensor& grad, const Tensor& values, const Tensor& offsets) {
  Tensor result = Operator<cumprod_backward>::below_autograd(grad, values, offsets);
  if (!needs_history({grad, values})) return result;
  record("CumprodBackwardBackward", {grad, values}, result, {}, [](const Backward&) -> Tensors {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "cumprod along a ragged dim has no second derivative.");
  });
  return result;
}

Tensor logcumsumexp(const Tensor& values, const Tensor& offsets, bool reverse) {
  const char* op = "logcumsumexp";
  TORCH_CHECK(is_kernel_float(values.scalar_type()), op, ": values must be floating-point, but are ",
              values.scalar_type(), ".");
  return map_in_buckets(op, offsets, {{values, -INFINITY}}, [&](const Tensors& parts, const Tensor&) {
    return reverse ? parts[0].flip(1).logcumsumexp(1).flip(1) : parts[0].logcumsumexp(1);
  });
}

Tensor logcumsumexp_with_history(const Tensor& values, const Tensor& offsets, bool reverse) {
  Tensor result = Operator<logcumsumexp>::below_autograd(values, offsets, reverse);
  if (!needs_history(values)) return result;
  record("LogcumsumexpBackward", values, result, {values, result, offsets}, [reverse](const Backward& b) {
    // The sum of grad[j] * exp(values[i] - result[j]) over the later rows j, for each sign apart so as to take logs.
    const auto positive_part = [&](const Tensor& grad) {
      const Tensor none = grad.le(0), logs = grad.masked_fill(none, 1).log() - b.saved[1];
      const Tensor lowest = grad.new_full({}, -INFINITY).nan_to_num();
      return (Operator<logcumsumexp>::call(lowest.where(none, logs), b.saved[2], !reverse) + b.saved[0]).exp();
    };
    return Tensors{positive_part(b.grad) - positive_part(-b.grad)};
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<cumprod>::define(library, "cumprod(Tensor values, Tensor offsets) -> Tensor", cumprod_with_history,
                            {kMayWait});
  Operator<cumprod_backward>::define(library, "_cumprod_backward(Tensor grad, Tensor values, Tensor offsets) -> Tensor",
                                     cumprod_backward_with_history, {kMayWait});
  Operator<logcumsumexp>::define(library, "logcumsumexp(Tensor values, Tensor offsets, bool reverse=False) -> Tensor",
                                 logcumsumexp_with_history, {kMayWait});
}

}  // namespace ragged
