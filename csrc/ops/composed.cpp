#include "ops/composed.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

namespace ragged::composed {
namespace {

// The rows of a batch, and the ways between them and one row for each item.
struct Items {
  const Tensor& offsets;
  const Tensor& values;

  Tensor spread(const Tensor& rows) const { return call::spread(rows, offsets, values.sym_size(0)); }
  Tensor sum(const Tensor& rows) const { return call::reduce("sum", rows, offsets); }
  Tensor lengths() const { return per_row(call::lengths("reduce", offsets, values.sym_size(0)), values); }
  Tensor degrees_of_freedom(double correction) const { return (lengths().to(at::kDouble) - correction).clamp_min(0); }
  Tensor deviations() const { return widened(values) - spread(call::reduce("mean", widened(values), offsets)); }
};

// Zeros are kept out of the division, and brought back as a factor that is right in value and in its derivative.
Tensor product_of_others(const Items& items) {
  const Tensor x = widened(items.values), is_zero = x.eq(0), nonzero = x.masked_fill(is_zero, 1);
  const Tensor zero = x.masked_fill(is_zero.logical_not(), 0);
  const Tensor other_zeros = items.spread(items.sum(is_zero)) - is_zero.to(at::kLong);
  const Tensor factor = (items.spread(items.sum(zero)) - zero) * other_zeros.eq(1) + other_zeros.eq(0);
  return items.spread(call::reduce("prod", nonzero, items.offsets)) / nonzero * factor;
}

}  // namespace

Tensor widened(const Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

Tensor reduce_backward(Reduction reduction, const Tensor& narrow_grad, const Tensor& values, const Tensor& offsets,
                       const Tensor& result, double correction) {
  const Items items{offsets, values};
  const Tensor grad = widened(narrow_grad);
  switch (reduction) {
    case Reduction::kProd:
      return items.spread(grad) * product_of_others(items).conj_physical();
    case Reduction::kLogSumExp:
      return items.spread(grad) * (widened(values) - items.spread(result)).exp();
    case Reduction::kVar:
      return items.spread(grad * (2 / items.degrees_of_freedom(correction)).to(grad.dtype())) * items.deviations();
    default: {
      const Tensor hits = values.eq(items.spread(result));
      return items.spread(grad / items.sum(hits).maximum(result.eq(result))) * hits;
    }
  }
}

Tensor softmax_backward(const Tensor& narrow_grad, const Tensor& result, const Tensor& offsets, bool log) {
  const Items items{offsets, result};
  const Tensor grad = widened(narrow_grad);
  return log ? grad - widened(result).exp() * items.spread(items.sum(grad))
             : result * (grad - items.spread(items.sum(grad * result)));
}

}  // namespace ragged::composed
