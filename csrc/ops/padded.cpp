// to_padded and from_padded, each the other's derivative.
#include "ops/copying.h"
#include "ops/operator.h"

namespace ragged {
namespace {

Tensor to_padded(const Tensor& values, const Tensor& offsets, const Scalar& padding_value,
                 std::optional<SymInt> max_length, std::string_view side, bool truncate) {
  const char* op = "to_padded";
  const bool left = pads_left(op, "side", side);
  const CheckedOffsets rows(op, values, offsets);
  const Fill fill(op, "padding_value", padding_value, values.scalar_type());
  const int64_t width = max_length ? checked_size(op, "max_length", *max_length) : rows.longest(op);
  if (max_length && !truncate) rows.check_lengths(op, width, "max_length", " Raise max_length, or pass truncate=True.");
  Tensor padded = allocate(op, shape_of({rows.items, width}, values, 1), values.options());
  Sources sources;
  run_plan(ToPaddedPlan<JoinedItems>{{sources.rows(values), rows}, {width, left, truncate}, rows.items}, padded,
           elements_from(values, 1), fill);
  return padded;
}

Tensor from_padded(const Tensor& padded, const Tensor& offsets, std::optional<SymInt> total_length,
                   std::string_view side, bool truncated) {
  const char* op = "from_padded";
  const bool left = pads_left(op, "side", side);
  check_plain(op, "padded", padded, 2);
  check_same_device(op, "padded", padded, "offsets", offsets);
  const CheckedOffsets rows(op, offsets, checked_total(op, total_length));
  TORCH_CHECK(rows.items == padded.size(0), op, ": offsets describes ", rows.items, " items, but padded has shape ",
              padded.sizes(), ".");
  if (!truncated) rows.check_lengths(op, padded.size(1), "padded.size(1)", "");
  Tensor values = allocate(op, shape_of({rows.total}, padded, 2), padded.options());
  Sources sources;
  run_plan(FromPaddedPlan{sources.rows(padded, 1), rows, {padded.size(1), left, truncated}}, values,
           elements_from(padded, 2));
  return values;
}

Tensor to_padded_with_history(const Tensor& values, const Tensor& offsets, const Scalar& padding_value,
                              std::optional<SymInt> max_length, std::string_view side, bool truncate) {
  Tensor padded = Operator<to_padded>::below_autograd(values, offsets, padding_value, max_length, side, truncate);
  if (!needs_history(values)) return padded;
  record("ToPaddedBackward", values, padded, offsets,
         [total = values.sym_size(0), side = std::string(side), truncate](const Backward& b) {
           return Tensors{Operator<from_padded>::call(b.grad, b.saved[0], total, side, truncate)};
         });
  return padded;
}

Tensor from_padded_with_history(const Tensor& padded, const Tensor& offsets, std::optional<SymInt> total_length,
                                std::string_view side, bool truncated) {
  Tensor values = Operator<from_padded>::below_autograd(padded, offsets, total_length, side, truncated);
  if (!needs_history(padded)) return values;
  record("FromPaddedBackward", padded, values, offsets,
         [width = padded.sym_size(1), side = std::string(side), truncated](const Backward& b) {
           return Tensors{Operator<to_padded>::call(b.grad, b.saved[0], 0, width, side, truncated)};
         });
  return values;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<to_padded>::define(library,
                              "to_padded(Tensor values, Tensor offsets, Scalar padding_value=0, "
                              "SymInt? max_length=None, *, str side='right', bool truncate=False) -> Tensor",
                              to_padded_with_history, {kMayWait});
  Operator<from_padded>::define(library,
                                "from_padded(Tensor padded, Tensor offsets, SymInt? total_length=None, *, "
                                "str side='right', bool truncated=False) -> Tensor",
                                from_padded_with_history, {kMayWait});
}

}  // namespace ragged
