// Operators between the packed form of RNNs and the padded or ragged form.
#include "core/host_copy.h"
#include "ops/copying.h"
#include "ops/operator.h"
#include "ops/packing.h"

namespace ragged {
namespace {

using Packed = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The forms that are packed and unpacked. The private operators take one as an int.
enum Form : int64_t { kTimeMajor, kBatchFirst, kRagged };

Tensor pack_padded_rows(const char* op, const Tensor& padded, bool batch_first, const Packing& packing) {
  Tensor data = allocate(op, shape_of({packing.steps.total}, padded, 2), padded.options());
  Sources sources;
  Rows steps = sources.rows(padded, 1);
  if (batch_first) {
    std::swap(steps.line_stride, steps.row_stride);
    steps.count = padded.size(0);
  }
  const FromPaddedPlan plan{steps, packing.steps, {steps.count, false, false}};
  run_plan(packing.order().data ? ReorderedPlan<FromPaddedPlan>{{}, plan, packing.order()} : Plan(plan), data,
           elements_from(padded, 2));
  return data;
}

Tensor pack_ragged_rows(const char* op, const Tensor& values, const Offsets& offsets, const Packing& packing) {
  Tensor data = allocate(op, values.sym_sizes(), values.options());
  Sources sources;
  run_plan(PackItemsPlan{{sources.rows(values), offsets}, packing.steps, packing.order()}, data,
           elements_from(values, 1));
  return data;
}

Tensor unpack_padded_rows(const char* op, const Tensor& data, const Packing& packing, bool batch_first, int64_t length,
                          const Fill& fill) {
  TORCH_CHECK_VALUE(length >= packing.steps.items, op,
                    ": Expected total_length to be at least the length of the longest ", "sequence, ",
                    packing.steps.items, ", but got total_length=", length, ".");
  const int64_t items = packing.items();
  Tensor padded = allocate(op, batch_first ? shape_of({items, length}, data, 1) : shape_of({length, items}, data, 1),
                           data.options());
  Sources sources;
  const JoinedItems steps{sources.rows(data), packing.steps};
  const ToPaddedPlan<JoinedItems> by_step{steps, {items, false, false}, length};
  const Indices ranks = packing.ranks();
  const Plan plan = batch_first  ? UnpackItemsPlan<Even>{{}, steps, ranks, {items, length}}
                    : ranks.data ? ReorderedPlan<ToPaddedPlan<JoinedItems>>{{}, by_step, ranks}
                                 : Plan(by_step);
  run_plan(plan, padded, elements_from(data, 1), fill);
  return padded;
}

Packing checked_packing(const char* op, const Tensor& data, const Tensor& batch_sizes, const MaybeTensor& unsorted) {
  check_plain(op, "data", data, 1);
  return Packing::of_sequence(op, batch_sizes, unsorted, data.size(0), data.device());
}

void check_not_empty(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, op, ": Cannot pack empty tensors, but ", name, " is empty, with shape ",
              tensor.sizes(), ".");
}

Packed pack_padded(const Tensor& input, const Tensor& lengths, bool batch_first, bool enforce_sorted) {
  const char* op = "pack_padded";
  check_plain(op, "input", input, 0);
  check_not_empty(op, "input", input);
  check_plain(op, "input", input, 2);
  const int64_t items = input.size(batch_first ? 0 : 1), steps = input.size(batch_first ? 1 : 0);
  TORCH_CHECK(lengths.numel() == items, op, ": lengths has ", lengths.numel(), " entries, but the input has ", items,
              " items (shape ", input.sizes(), ", batch_first=", batch_first ? "True" : "False", ").");
  const Packing packing = Packing::of_lengths(op, lengths, steps, enforce_sorted, input.device());
  return {pack_padded_rows(op, input, batch_first, packing), packing.batch_sizes, packing.sorted_indices,
          packing.unsorted_indices};
}

Packed to_packed(const Tensor& values, const Tensor& offsets, bool enforce_sorted) {
  const char* op = "to_packed";
  const CheckedOffsets rows(op, values, offsets);
  check_not_empty(op, "values", values);
  const Packing packing =
      Packing::of_lengths(op, read_on_host(op, offsets).diff(), rows.longest(op), enforce_sorted, values.device());
  return {pack_ragged_rows(op, values, rows, packing), packing.batch_sizes, packing.sorted_indices,
          packing.unsorted_indices};
}

std::tuple<Tensor, Tensor> pad_packed(const Tensor& data, const Tensor& batch_sizes,
                                      const MaybeTensor& unsorted_indices, bool batch_first,
                                      const Scalar& padding_value, std::optional<SymInt> total_length) {
  const char* op = "pad_packed";
  const Packing packing = checked_packing(op, data, batch_sizes, unsorted_indices);
  const Fill fill(op, "padding_value", padding_value, data.scalar_type());
  const int64_t length = total_length ? total_length->expect_int() : packing.steps.items;
  Tensor lengths = packing.lengths();  // first, so that its sync does not wait for the copy
  return {unpack_padded_rows(op, data, packing, batch_first, length, fill), lengths};
}

std::tuple<Tensor, Tensor> from_packed(const Tensor& data, const Tensor& batch_sizes,
                                       const MaybeTensor& unsorted_indices) {
  const char* op = "from_packed";
  const Packing packing = checked_packing(op, data, batch_sizes, unsorted_indices);
  const Tensor offsets = packing.offsets(), values = allocate(op, data.sym_sizes(), data.options());
  Sources sources;
  const Uneven items{{{offsets.const_data_ptr()}, packing.items(), data.size(0)}};
  run_plan(UnpackItemsPlan<Uneven>{{}, {sources.rows(data), packing.steps}, packing.ranks(), items}, values,
           elements_from(data, 1));
  return {values, offsets};
}

// The derivative of unpacking: packs `source` in a given order, into `rows` rows.
Tensor pack_like(const Tensor& source, const Tensor& batch_sizes, const MaybeTensor& unsorted_indices, int64_t form,
                 SymInt rows) {
  const char* op = "_pack_like";
  TORCH_CHECK(within(form, kRagged + 1), op, ": form must be 0, 1 or 2, but is ", form, ".");
  check_plain(op, "source", source, form == kRagged ? 1 : 2);
  const Packing packing =
      Packing::of_sequence(op, batch_sizes, unsorted_indices, checked_size(op, "rows", rows), source.device());
  if (form == kRagged) return pack_ragged_rows(op, source, CheckedOffsets(op, source, packing.offsets()), packing);
  TORCH_CHECK(source.size(1 - form) == packing.items() && source.size(form) >= packing.steps.items, op,
              ": source has shape ", source.sizes(), ", but batch_sizes describes ", packing.items(),
              " items of up to ", packing.steps.items, " steps.");
  return pack_padded_rows(op, source, form == kBatchFirst, packing);
}

// The derivative of packing: the padded form of a known size, without the lengths that would cost a GPU a sync.
Tensor pad_like(const Tensor& data, const Tensor& batch_sizes, const MaybeTensor& unsorted_indices, bool batch_first,
                SymInt items, SymInt length) {
  const char* op = "_pad_like";
  const Packing packing = checked_packing(op, data, batch_sizes, unsorted_indices);
  TORCH_CHECK(items == packing.items(), op, ": items is ", items, ", but batch_sizes[0] = ", packing.items(), ".");
  return unpack_padded_rows(op, data, packing, batch_first, length.expect_int(), {});
}

Tensor invert_permutation(const Tensor& permutation) {
  return checked_inverse("invert_permutation", "permutation", permutation).to(permutation.scalar_type());
}

void record_packing(const Tensor& source, Form form, const Tensor& data, const Tensor& batch_sizes,
                    const MaybeTensor& unsorted_indices) {
  if (!needs_history(source)) return;
  record("PackBackward", source, data, {batch_sizes, unsorted_indices.value_or(Tensor())},
         [form, shape = shape_of({}, source, 0)](const Backward& b) {
           const MaybeTensor unsorted = if_defined(b.saved[1]);
           if (form == kRagged) return Tensors{std::get<0>(Operator<from_packed>::call(b.grad, b.saved[0], unsorted))};
           return Tensors{Operator<pad_like>::call(b.grad, b.saved[0], unsorted, form, shape[1 - form], shape[form])};
         });
}

void record_unpacking(const Tensor& data, Form form, const Tensor& output, const Tensor& batch_sizes,
                      const MaybeTensor& unsorted_indices) {
  if (!needs_history(data)) return;
  record("UnpackBackward", data, output, {batch_sizes, unsorted_indices.value_or(Tensor())},
         [form, rows = data.sym_size(0)](const Backward& b) {
           return Tensors{Operator<pack_like>::call(b.grad, b.saved[0], if_defined(b.saved[1]), form, rows)};
         });
}

Packed with_packing_history(const Tensor& source, Form form, bool enforce_sorted, Packed packed) {
  const auto& [data, batch_sizes, sorted, unsorted] = packed;
  record_packing(source, form, data, batch_sizes, enforce_sorted ? MaybeTensor() : unsorted);
  return packed;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<pack_padded>::define(
      library,
      "pack_padded(Tensor input, Tensor lengths, bool batch_first=False, bool enforce_sorted=True) -> "
      "(Tensor data, Tensor batch_sizes, Tensor sorted_indices, Tensor unsorted_indices)",
      [](const Tensor& input, const Tensor& lengths, bool batch_first, bool enforce_sorted) {
        return with_packing_history(input, Form(batch_first), enforce_sorted,
                                    Operator<pack_padded>::below_autograd(input, lengths, batch_first, enforce_sorted));
      },
      {kMayWait});
  Operator<to_packed>::define(library,
                              "to_packed(Tensor values, Tensor offsets, bool enforce_sorted=False) -> "
                              "(Tensor data, Tensor batch_sizes, Tensor sorted_indices, Tensor unsorted_indices)",
                              [](const Tensor& values, const Tensor& offsets, bool enforce_sorted) {
                                return with_packing_history(
                                    values, kRagged, enforce_sorted,
                                    Operator<to_packed>::below_autograd(values, offsets, enforce_sorted));
                              },
                              {kMayWait});
  Operator<pad_packed>::define(
      library,
      "pad_packed(Tensor data, Tensor batch_sizes, Tensor? unsorted_indices, bool batch_first=False, "
      "Scalar padding_value=0, SymInt? total_length=None) -> (Tensor padded, Tensor lengths)",
      [](const Tensor& data, const Tensor& sizes, const MaybeTensor& unsorted, bool batch_first, const Scalar& value,
         std::optional<SymInt> length) {
        auto result = Operator<pad_packed>::below_autograd(data, sizes, unsorted, batch_first, value, length);
        record_unpacking(data, Form(batch_first), std::get<0>(result), sizes, unsorted);
        return result;
      },
      {kMayWait});
  Operator<from_packed>::define(
      library,
      "from_packed(Tensor data, Tensor batch_sizes, Tensor? unsorted_indices) -> (Tensor values, Tensor offsets)",
      [](const Tensor& data, const Tensor& sizes, const MaybeTensor& unsorted) {
        auto result = Operator<from_packed>::below_autograd(data, sizes, unsorted);
        record_unpacking(data, kRagged, std::get<0>(result), sizes, unsorted);
        return result;
      },
      {kMayWait});
  Operator<pack_like>::define(
      library,
      "_pack_like(Tensor source, Tensor batch_sizes, Tensor? unsorted_indices, int form, SymInt rows) -> Tensor",
      [](const Tensor& source, const Tensor& sizes, const MaybeTensor& unsorted, int64_t form, SymInt rows) {
        Tensor data = Operator<pack_like>::below_autograd(source, sizes, unsorted, form, rows);
        record_packing(source, Form(form), data, sizes, unsorted);
        return data;
      },
      {kMayWait});
  Operator<pad_like>::define(
      library,
      "_pad_like(Tensor data, Tensor batch_sizes, Tensor? unsorted_indices, bool batch_first, SymInt items, "
      "SymInt length) -> Tensor",
      [](const Tensor& data, const Tensor& sizes, const MaybeTensor& unsorted, bool batch_first, SymInt items,
         SymInt length) {
        Tensor padded = Operator<pad_like>::below_autograd(data, sizes, unsorted, batch_first, items, length);
        record_unpacking(data, Form(batch_first), padded, sizes, unsorted);
        return padded;
      },
      {kMayWait});
  Operator<invert_permutation>::define(library, "invert_permutation(Tensor permutation) -> Tensor");
}

}  // namespace ragged
