// A factor and a summand for each item, in one pass. It is the last step of a norm over an item's rows.
#include "cpu/kernels.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

template <class T>
void scale_typed(const Batch& batch, const void* factors, const void* summands, void* output) {
  const int64_t width = batch.width;
  cpu::in_parallel(batch.offsets.total, 1 + 32768 / width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin, item = batch.offsets.find(begin); row < end; ++row) {
      while (row >= batch.offsets[item + 1]) ++item;
      const T* x = static_cast<const T*>(batch.values) + row * width;
      const T *a = static_cast<const T*>(factors) + item * width, *b = static_cast<const T*>(summands) + item * width;
      T* __restrict out = static_cast<T*>(output) + row * width;
      for (int64_t i = 0; i < width; ++i) out[i] = x[i] * a[i] + b[i];
    }
  });
}

Tensor scale_items(const Tensor& values, const Tensor& offsets, const Tensor& factor, const Tensor& summand) {
  const char* op = "scale_items";
  TORCH_CHECK(values.scalar_type() == at::kFloat || values.scalar_type() == at::kDouble, op,
              ": values must be float32 or float64, but are ", values.scalar_type(), ".");
  const CheckedBatch batch(op, values, offsets, values.scalar_type());
  const int64_t total = batch.offsets.total;
  check_like(op, "factor", factor, values, shape_of({batch.offsets.items}, values, 1));
  check_like(op, "summand", summand, values, factor.sym_sizes());
  if (!checks_on_host(values.device()))
    return call::spread(summand, offsets, total).addcmul_(values, call::spread(factor, offsets, total));
  const Tensor result = batch.allocate({total}, batch.dtype);
  const Tensor factors = dense_as(factor, batch.dtype), summands = dense_as(summand, batch.dtype);
  if (result.numel() == 0) return result;
  const auto scale = batch.dtype == at::kFloat ? scale_typed<float> : scale_typed<double>;
  scale(batch, factors.const_data_ptr(), summands.const_data_ptr(), result.mutable_data_ptr());
  return result;
}

Tensor with_history(const Tensor& values, const Tensor& offsets, const Tensor& factor, const Tensor& summand) {
  Tensor result = Operator<scale_items>::below_autograd(values, offsets, factor, summand);
  if (!needs_history({values, factor, summand})) return result;
  record("ScaleItemsBackward", {values, factor, summand}, result, {values, offsets, factor}, [](const Backward& b) {
    const Tensor &values = b.saved[0], &offsets = b.saved[1], &factor = b.saved[2];
    Tensors grads(3);
    if (b.needs[1]) grads[1] = call::reduce("sum", b.grad * values, offsets);
    if (b.needs[2]) grads[2] = call::reduce("sum", b.grad, offsets);
    if (b.needs[0]) {
      grads[0] = Operator<scale_items>::call(b.grad, offsets, factor, factor.new_zeros_symint(factor.sym_sizes()));
    }
    return grads;
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<scale_items>::define(
      library, "scale_items(Tensor values, Tensor offsets, Tensor factor, Tensor summand) -> Tensor", with_history);
}

}  // namespace ragged
