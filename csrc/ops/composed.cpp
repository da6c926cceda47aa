#include "ops/composed.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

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
  Tensor peak() const { return widened(call::reduce("amax", values, offsets, -INFINITY)); }
};

Tensor fold(Reduction reduction, const CheckedBatch& batch) {
  const auto wide = batch.tensor.is_complex()          ? at::kComplexDouble
                    : batch.tensor.is_floating_point() ? at::kDouble
                                                       : at::kLong;
  Tensor result = batch.allocate({batch.offsets.items}, wide);
  if (result.numel() > 0) On(result.device())->items.fold(reduction, batch, result.mutable_data_ptr());
  return result;
}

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

Tensor reduce(Reduction reduction, const CheckedBatch& batch, double correction) {
  const Items items{batch.rows.tensor, batch.tensor};
  switch (reduction) {
    case Reduction::kMean:
      return fold(Reduction::kSum, batch) / items.lengths();
    case Reduction::kVar:
      return items.sum(items.deviations().square()) / items.degrees_of_freedom(correction);
    case Reduction::kLogSumExp: {
      const Tensor peak = items.peak(), shift = peak.masked_fill(peak.isinf(), 0);
      return items.sum((batch.tensor - items.spread(shift)).exp_()).log_() + shift;
    }
    default:
      return fold(reduction, batch);
  }
}

Tensor first_rows(const CheckedBatch& batch, const Tensor& best) {
  const Items items{batch.rows.tensor, batch.tensor};
  const Tensor hits = batch.tensor.eq(items.spread(best)).logical_or_(batch.tensor.isnan());
  const Tensor rows = per_row(call::positions(items.offsets, batch.offsets.total), hits);
  const Tensor first = call::reduce("amin", at::where(hits, rows, INT64_MAX), items.offsets, INT64_MAX);
  return first.masked_fill_(first.eq(INT64_MAX), -1);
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

Tensor softmax(const Tensor& values, const Tensor& offsets, bool log) {
  const Items items{offsets, values};
  const Tensor shifted = values - items.spread(items.peak()), weights = shifted.exp(), total = items.sum(weights);
  return log ? shifted.sub_(items.spread(total.log())) : weights.div_(items.spread(total));
}

Tensor softmax_backward(const Tensor& narrow_grad, const Tensor& result, const Tensor& offsets, bool log) {
  const Items items{offsets, result};
  const Tensor grad = widened(narrow_grad);
  return log ? grad - widened(result).exp() * items.spread(items.sum(grad))
             : result * (grad - items.spread(items.sum(grad * result)));
}

}  // namespace ragged::composed
