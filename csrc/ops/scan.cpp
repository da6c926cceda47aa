// Operators that give a row for each row, from all rows of its item: softmax, log_softmax and cumsum.
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "ops/composed.h"
#include "ops/operator.h"

namespace ragged {
namespace {

CheckedBatch checked_floats(bool log, const Tensor& values, const Tensor& offsets) {
  const char* op = log ? "log_softmax" : "softmax";
  TORCH_CHECK(is_kernel_float(values.scalar_type()), op,
              ": values must be float16, bfloat16, float32 or float64, but is ", values.scalar_type(), ".");
  return {op, values, offsets, values.scalar_type()};
}

template <bool kLog>
Tensor softmax(const Tensor& values, const Tensor& offsets) {
  const CheckedBatch batch = checked_floats(kLog, values, offsets);
  Tensor result = batch.allocate({batch.offsets.total}, batch.dtype);
  if (result.numel() > 0) batch.on_device()->items.softmax(batch, kLog, result.mutable_data_ptr());
  return result;
}

Tensor softmax_backward(const Tensor& grad, const Tensor& result, const Tensor& offsets, bool log) {
  const CheckedBatch batch = checked_floats(log, result, offsets);
  check_like(batch.op, "grad", grad, result, result.sym_sizes());
  Tensor output = batch.allocate({batch.offsets.total}, batch.dtype);
  if (output.numel() > 0)
    batch.on_device()->items.softmax_backward(batch, log, dense_as(grad, batch.dtype).const_data_ptr(),
                                              output.mutable_data_ptr());
  return output;
}

template <bool kLog>
Tensor softmax_with_history(const Tensor& values, const Tensor& offsets) {
  Tensor result = Operator<softmax<kLog>>::below_autograd(values, offsets);
  if (!needs_history(values)) return result;
  record("SoftmaxBackward", values, result, {result, offsets}, [](const Backward& b) {
    return Tensors{c10::GradMode::is_enabled()
                       ? composed::softmax_backward(b.grad, b.saved[0], b.saved[1], kLog)
                       : Operator<softmax_backward>::call(b.grad, b.saved[0], b.saved[1], kLog)};
  });
  return result;
}

Tensor cumsum(const Tensor& values, const Tensor& offsets, bool reverse) {
  const char* op = "cumsum";
  check_plain(op, "values", values, 1);
  if (values.is_complex()) return at::view_as_complex(cumsum(at::view_as_real(values), offsets, reverse));
  const auto dtype = at::isIntegralType(values.scalar_type(), true) ? at::kLong : values.scalar_type();
  TORCH_CHECK(dtype == at::kLong || is_kernel_float(dtype), op, ": values of dtype ", dtype, " are not supported.");
  const bool widens = at::isReducedFloatingType(dtype) && checks_on_host(values.device());
  const CheckedBatch batch(op, values, offsets, widens ? at::kFloat : dtype);
  const Tensor result = batch.allocate({batch.offsets.total}, batch.dtype);
  if (result.numel() > 0) batch.on_device()->items.cumsum(batch, reverse, result.mutable_data_ptr());
  return dense_as(result, dtype);
}

Tensor cumsum_with_history(const Tensor& values, const Tensor& offsets, bool reverse) {
  Tensor result = Operator<cumsum>::below_autograd(values, offsets, reverse);
  if (!needs_history(values)) return result;
  record("CumsumBackward", values, result, offsets,
         [reverse](const Backward& b) { return Tensors{Operator<cumsum>::call(b.grad, b.saved[0], !reverse)}; });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<softmax<false>>::define(library, "softmax(Tensor values, Tensor offsets) -> Tensor",
                                   softmax_with_history<false>);
  Operator<softmax<true>>::define(library, "log_softmax(Tensor values, Tensor offsets) -> Tensor",
                                  softmax_with_history<true>);
  Operator<softmax_backward>::define(
      library, "_softmax_backward(Tensor grad, Tensor result, Tensor offsets, bool log) -> Tensor");
  Operator<cumsum>::define(library, "cumsum(Tensor values, Tensor offsets, bool reverse=False) -> Tensor",
                           cumsum_with_history);
}

}  // namespace ragged
