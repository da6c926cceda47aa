// Stable sorting within each item: sort, argsort and topk.
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// With k, the results have k rows for each item. Without `with_values`, the first is empty.
std::tuple<Tensor, Tensor> sort_items(const Tensor& values, const Tensor& offsets, bool descending,
                                      std::optional<SymInt> top, bool with_values) {
  const char* op = top ? "topk" : "sort";
  const auto dtype = values.scalar_type();
  TORCH_CHECK(is_kernel_float(dtype) || at::isIntegralType(dtype, true), op, ": values of dtype ", dtype,
              " have no order.");
  const int64_t k = top ? checked_size(op, "k", *top) : -1;
  const CheckedBatch batch(op, values, offsets, dtype, greater(k, 0));
  const int64_t rows = top ? checked_product(op, {batch.offsets.items, k}) : batch.offsets.total;
  const Tensor sorted = batch.allocate({with_values ? rows : 0}, dtype), order = batch.allocate({rows}, at::kLong);
  if (order.numel() == 0) {
    batch.rows.check_on_device(batch.limits);
  } else {
    batch.on_device()->items.sort(batch, descending, k, with_values ? sorted.mutable_data_ptr() : nullptr,
                                  order.mutable_data_ptr<int64_t>());
  }
  return {sorted, order};
}

std::tuple<Tensor, Tensor> sort_with_history(const Tensor& values, const Tensor& offsets, bool descending,
                                             std::optional<SymInt> top, bool with_values) {
  const auto [sorted, order] = Operator<sort_items>::below_autograd(values, offsets, descending, top, with_values);
  if (!with_values || !needs_history(values)) return {sorted, order};
  record("SortBackward", values, sorted, {offsets, order}, [top, total = values.sym_size(0)](const Backward& b) {
    const Tensor& offsets = b.saved[0];
    const Tensor kept = top ? call::even_offsets(offsets.sym_size(0) - 1, *top, offsets) : offsets;
    return Tensors{call::scatter_add(b.grad, offsets, b.saved[1], kept, Bounds::kSkip, total)};
  });
  return {sorted, order};
}

std::tuple<Tensor, Tensor> sort(const Tensor& values, const Tensor& offsets, bool descending) {
  return Operator<sort_items>::call(values, offsets, descending, std::nullopt, true);
}

Tensor argsort(const Tensor& values, const Tensor& offsets, bool descending) {
  return std::get<1>(Operator<sort_items>::call(values, offsets, descending, std::nullopt, false));
}

std::tuple<Tensor, Tensor> topk(const Tensor& values, const Tensor& offsets, SymInt k, bool largest) {
  const auto [best, rows] = Operator<sort_items>::call(values, offsets, largest, k, true);
  const Shape shape = shape_of({offsets.sym_size(0) - 1, k}, values, 1);
  return {best.view_symint(shape), rows.view_symint(shape)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<sort_items>::define(
      library, "_sort(Tensor values, Tensor offsets, bool descending, SymInt? k, bool with_values) -> (Tensor, Tensor)",
      sort_with_history);
  define_composite(
      library, "sort(Tensor values, Tensor offsets, bool descending=False) -> (Tensor values, Tensor indices)", sort);
  define_composite(library, "argsort(Tensor values, Tensor offsets, bool descending=False) -> Tensor", argsort);
  define_composite(
      library, "topk(Tensor values, Tensor offsets, SymInt k, bool largest=True) -> (Tensor values, Tensor indices)",
      topk);
}

}  // namespace ragged
