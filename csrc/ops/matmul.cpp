// A matrix product for each item. The CPU has a kernel for small ones. All else goes to torch's, on buckets.
#include <ATen/ops/mm.h>

#include "ops/buckets.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// From these on, an item is worth a call of BLAS. The first is in multiplications.
constexpr int64_t kLargeItem = 1 << 22;
constexpr int64_t kMaxKernelRows = 1 << 14;

// Float and double only.
Tensor multiply_by_kernel(const CheckedBatch& batch, const Tensor& other, bool transposed) {
  const int64_t items = batch.offsets.items, total = batch.offsets.total, inner = batch.width, columns = other.size(-1);
  const Tensor output =
      allocate(batch.op, transposed ? Shape{items, inner, columns} : Shape{total, columns}, other.options());
  if (output.numel() == 0) return output;
  const int64_t max_rows = lesser(kLargeItem / greater(inner * columns, 1), kMaxKernelRows);
  batch.on_device()->items.matmul({batch,
                                   transposed,
                                   other.const_data_ptr(),
                                   {transposed ? 0 : other.stride(0), other.stride(-2), other.stride(-1)},
                                   columns,
                                   max_rows,
                                   output.mutable_data_ptr()});
  for (int64_t item = 0; item < items && max_rows < total; ++item) {
    if (batch.offsets.length(item) <= max_rows) continue;
    const auto rows = [&](const Tensor& x) { return x.narrow(0, batch.offsets[item], batch.offsets.length(item)); };
    Tensor out = transposed ? output[item] : rows(output);
    at::mm_out(out, transposed ? rows(batch.tensor).t() : rows(batch.tensor), transposed ? rows(other) : other[item]);
  }
  return output;
}

Tensor multiply_in_buckets(const char* op, const Tensor& values, const CheckedOffsets& rows, const Tensor& other,
                           bool transposed) {
  const int64_t inner = values.size(1), columns = other.size(-1);
  std::vector<Extents> lengths;
  read_lengths(op, rows, 0, lengths);
  const Buckets buckets(lengths, {{0, 0, 3 * (inner + columns) * values.element_size()}}, 0, values.device());
  const Tensor left = buckets.pad(0, values.unsqueeze(0), rows);
  const Tensor right = transposed           ? buckets.pad(0, other.unsqueeze(0), rows)
                       : buckets.in_order() ? other
                                            : other.index_select(0, buckets.order());
  const Tensor out = transposed ? allocate(op, {rows.items, inner, columns}, values.options())
                                : buckets.allocate(0, 1, columns, values.options());
  for (const Bucket& bucket : buckets) {
    const auto rows_of = [&](const Tensor& padded) { return buckets.part(0, padded, bucket, 1).select(1, 0); };
    const auto items_of = [&](const Tensor& matrices) { return matrices.narrow(0, bucket.first, bucket.count); };
    transposed ? multiply_into(items_of(out), rows_of(left).mT(), rows_of(right))
               : multiply_into(rows_of(out), rows_of(left), items_of(right));
  }
  if (transposed) return buckets.in_order() ? out : out.index_select(0, buckets.ranks());
  return buckets.unpad(0, out, rows, 1).squeeze_(0);
}

Tensor multiply(const char* op, const Tensor& values, const Tensor& offsets, const Tensor& other, bool transposed) {
  const auto dtype = values.scalar_type();
  check_plain(op, "other", other, 0);
  check_same_device(op, "values", values, "other", other);
  TORCH_CHECK(other.scalar_type() == dtype, op, ": the operands must have one dtype, but are ", dtype, " and ",
              other.scalar_type(), ".");
  const CheckedOffsets rows(op, values, offsets);
  const bool fits = values.dim() == 2 &&
                    (transposed ? other.dim() == 2 && other.size(0) == rows.total
                                : other.dim() == 3 && other.size(0) == rows.items && other.size(1) == values.size(1));
  TORCH_CHECK(fits, op, ": expected shapes (n, D) and ", transposed ? "(n, E)" : "(B, D, E)", " with B = ", rows.items,
              ", but got ", values.sizes(), " and ", other.sizes(), ".");
  if (!is_kernel_float(dtype) || !On(values.device())->items.matmul)
    return multiply_in_buckets(op, values, rows, other, transposed);
  const auto wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
  return dense_as(
      multiply_by_kernel({op, values, offsets, wide}, wide == dtype ? other : dense_as(other, wide), transposed),
      dtype);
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
  Operator<bmm>::define(library, "bmm(Tensor values, Tensor offsets, Tensor other) -> Tensor", with_history<bmm>,
                        {kMayWait});
  Operator<bmm_transposed>::define(library, "bmm_transposed(Tensor values, Tensor offsets, Tensor other) -> Tensor",
                                   with_history<bmm_transposed>, {kMayWait});
}

}  // namespace ragged
