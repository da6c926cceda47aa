// A matrix product for each item. Small ones go to our kernel, which takes all in one call, and large ones to BLAS.
#include <ATen/ops/mm.h>

#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// In multiplications an item. On a GPU it applies to the mean item, since the lengths would cost a sync.
constexpr int64_t kLargeOnHost = 1 << 22, kLargeOnDevice = 1 << 25;
constexpr int64_t kMaxKernelRows = 1 << 14;

Tensor multiply(const char* op, const Tensor& values, const Tensor& offsets, const Tensor& given, bool transposed) {
  const auto dtype = values.scalar_type(), wide = dtype == at::kHalf || dtype == at::kBFloat16 ? at::kFloat : dtype;
  check_plain(op, "other", given, 0);
  check_same_device(op, "values", values, "other", given);
  TORCH_CHECK(given.scalar_type() == dtype, op, ": the operands must have one dtype, but are ", dtype, " and ",
              given.scalar_type(), ".");
  const CheckedBatch batch(op, values, offsets, wide);
  const int64_t items = batch.offsets.items, total = batch.offsets.total, inner = batch.width;
  TORCH_CHECK(values.dim() == 2 && (transposed ? given.dim() == 2 && given.size(0) == total
                                               : given.dim() == 3 && given.size(0) == items && given.size(1) == inner),
              op, ": expected shapes (n, D) and ", transposed ? "(n, E)" : "(B, D, E)", " with B = ", items,
              ", but got ", values.sizes(), " and ", given.sizes(), ".");
  const Tensor other = wide == dtype ? given : dense_as(given, wide);
  const int64_t columns = other.size(-1);
  const Tensor output =
      allocate(op, transposed ? Shape{items, inner, columns} : Shape{total, columns}, other.options());
  if (output.numel() == 0) return dense_as(output, dtype);

  const int64_t per_row = greater(inner * columns, 1);
  int64_t max_rows = batch.on_host()                            ? lesser(kLargeOnHost / per_row, kMaxKernelRows)
                     : total / items > kLargeOnDevice / per_row ? -1
                                                                : total;
  if (wide != at::kFloat && wide != at::kDouble) max_rows = -1;
  if (max_rows >= 0) {
    const Products products{batch,
                            transposed,
                            other.const_data_ptr(),
                            {transposed ? 0 : other.stride(0), other.stride(-2), other.stride(-1)},
                            columns,
                            max_rows,
                            output.mutable_data_ptr()};
    On(values.device())->items.matmul(products);
  }
  if (max_rows >= total) return dense_as(output, dtype);
  const Tensor starts = batch.rows.tensor.cpu();
  const Offsets on_host{{starts.const_data_ptr(), batch.offsets.starts.narrow}, items, total};
  for (int64_t item = 0; item < items; ++item) {
    if (on_host.length(item) <= max_rows) continue;
    const auto rows = [&](const Tensor& tensor) { return tensor.narrow(0, on_host[item], on_host.length(item)); };
    Tensor out = transposed ? output[item] : rows(output);
    at::mm_out(out, transposed ? rows(batch.tensor).t() : rows(batch.tensor), transposed ? rows(other) : other[item]);
  }
  return dense_as(output, dtype);
}

Tensor bmm(const Tensor& values, const Tensor& offsets, const Tensor& other) {
  return multiply("bmm", values, offsets, other, false);
}

Tensor bmm_transposed(const Tensor& values, const Tensor& offsets, const Tensor& other) {
  return multiply("bmm_transposed", values, offsets, other, true);
}

template <auto* kernel>
Tensor with_history(const Tensor& values, const Tensor& offsets, const Tensor& other) {
  Tensor output = Operator<kernel>::below_autograd(values, offsets, other);
  if (!needs_history({values, other})) return output;
  record("BmmBackward", {values, other}, output,
         {other.requires_grad() ? values : Tensor(), offsets, values.requires_grad() ? other : Tensor()},
         [transposed = other.dim() == 2](const Backward& b) {
           const Tensor &values = b.saved[0], &offsets = b.saved[1], &other = b.saved[2];
           Tensors grads(2);
           if (b.needs[0])
             grads[0] = transposed ? Operator<bmm>::call(other.conj(), offsets, b.grad.mT())
                                   : Operator<bmm>::call(b.grad, offsets, other.mH());
           if (b.needs[1])
             grads[1] =
                 (transposed ? Operator<bmm>::call : Operator<bmm_transposed>::call)(values.conj(), offsets, b.grad);
           return grads;
         });
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<bmm>::define(library, "bmm(Tensor values, Tensor offsets, Tensor other) -> Tensor", with_history<bmm>);
  Operator<bmm_transposed>::define(library, "bmm_transposed(Tensor values, Tensor offsets, Tensor other) -> Tensor",
                                   with_history<bmm_transposed>);
}

}  // namespace ragged
