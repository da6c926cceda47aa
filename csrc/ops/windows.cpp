#include "ops/windows.h"

#include <ATen/ops/arange.h>

#include "ops/copying.h"
#include "ops/items.h"

namespace ragged {
namespace {

using MaybeSize = std::optional<SymInt>;

// How StridePlan walks an item.
struct Walk {
  MaybeTensor firsts;
  int64_t first = 0;
  int64_t step = 1;
  bool inverse = false;
};

// Without `offsets`, all rows are one item, which serves every new item.
Tensor copy_runs(const char* op, const Tensor& values, const MaybeTensor& offsets, const Tensor& new_offsets,
                 const MaybeSize& total, const Walk& walk, const Fill& fill = {}) {
  check_plain(op, "values", values, 1);
  check_same_device(op, "values", values, "offsets", new_offsets);
  const CheckedOffsets items(op, values, offsets ? *offsets : single_item(values.size(0), values.device()));
  const CheckedOffsets out(op, new_offsets, checked_total(op, total));
  TORCH_CHECK(!offsets || items.items == out.items, op, ": offsets describes ", items.items, " items, but new_offsets ",
              out.items, ".");
  TORCH_CHECK_VALUE(walk.step != 0 && walk.step != INT64_MIN, op, ": the step cannot be ", walk.step, ".");
  IndexVector firsts;
  if (walk.firsts) {
    check_same_device(op, "values", values, "the first rows", *walk.firsts);
    firsts = IndexVector(op, "the first rows", *walk.firsts);
    TORCH_CHECK(firsts.size() == out.items, op, ": there are ", out.items, " items, but ", firsts.size(),
                " first rows.");
  }
  Tensor output = allocate(op, shape_of({out.total}, values, 1), values.options());
  Sources sources;
  run_plan(StridePlan{{{sources.rows(values), items}, out}, firsts, walk.first, walk.step, walk.inverse}, output,
           elements_from(values, 1), fill);
  return output;
}

Tensor take_windows(const Tensor& values, const Tensor& starts, const Tensor& offsets, MaybeSize total) {
  return copy_runs("take_windows", values, std::nullopt, offsets, total, {.firsts = starts});
}

// The adjoint of take_windows: adds item i to the rows from starts[i] on, of `total` rows of zeros.
Tensor add_windows(const Tensor& values, const Tensor& starts, const Tensor& offsets, SymInt total) {
  const char* op = "_add_windows";
  const CheckedBatch batch(op, values, offsets, values.scalar_type());
  check_same_device(op, "values", values, "starts", starts);
  const IndexVector firsts(op, "starts", starts);
  TORCH_CHECK(firsts.size() == batch.offsets.items, op, ": there are ", batch.offsets.items, " items, but ",
              firsts.size(), " starts.");
  if (const auto place_items = batch.on_device()->items.place_items; place_items && batch.width > 0) {
    const Tensor output = batch.allocate({checked_size(op, "total", total)}, batch.dtype);
    if (place_items(batch, firsts, output.size(0), output.mutable_data_ptr())) return output;
  }
  const int64_t taken = batch.offsets.total;
  const Tensor rows = call::spread(starts, offsets, taken).add(call::positions(offsets, taken));
  return call::scatter_add(values, std::nullopt, rows, std::nullopt, Bounds::kSkip, total);
}

Tensor take_windows_with_history(const Tensor& values, const Tensor& starts, const Tensor& offsets, MaybeSize total) {
  Tensor output = Operator<take_windows>::below_autograd(values, starts, offsets, total);
  if (!needs_history(values)) return output;
  record("TakeWindowsBackward", values, output, {starts, offsets}, [count = values.sym_size(0)](const Backward& b) {
    return Tensors{Operator<add_windows>::call(b.grad, b.saved[0], b.saved[1], count)};
  });
  return output;
}

Tensor add_windows_with_history(const Tensor& values, const Tensor& starts, const Tensor& offsets, SymInt total) {
  Tensor output = Operator<add_windows>::below_autograd(values, starts, offsets, total);
  if (!needs_history(values)) return output;
  record("AddWindowsBackward", values, output, {starts, offsets}, [count = values.sym_size(0)](const Backward& b) {
    return Tensors{call::take_windows(b.grad, b.saved[0], b.saved[1], count)};
  });
  return output;
}

// With `inverse`, the adjoint: row p of an item goes to row firsts + p * step of the new item.
template <bool inverse>
Tensor steps(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, const MaybeTensor& firsts,
             int64_t step, MaybeSize total) {
  return copy_runs("take_steps", values, offsets, new_offsets, total,
                   {.firsts = firsts, .step = step, .inverse = inverse});
}

template <bool inverse>
Tensor steps_with_history(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets,
                          const MaybeTensor& firsts, int64_t step, MaybeSize total) {
  Tensor output = Operator<steps<inverse>>::below_autograd(values, offsets, new_offsets, firsts, step, total);
  if (!needs_history(values)) return output;
  record("TakeStepsBackward", values, output, {offsets, new_offsets, firsts.value_or(Tensor())},
         [step, count = values.sym_size(0)](const Backward& b) {
           return Tensors{
               Operator<steps<!inverse>>::call(b.grad, b.saved[1], b.saved[0], if_defined(b.saved[2]), step, count)};
         });
  return output;
}

Tensor shift_items(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, SymInt shift,
                   const Scalar& value, MaybeSize total) {
  check_plain("shift_items", "values", values, 1);
  const Fill fill("shift_items", "value", value, values.scalar_type());
  return copy_runs("shift_items", values, offsets, new_offsets, total,
                   {.first = -greater(shift.expect_int(), -INT64_MAX)}, fill);
}

Tensor shift_items_with_history(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, SymInt shift,
                                const Scalar& value, MaybeSize total) {
  Tensor output = Operator<shift_items>::below_autograd(values, offsets, new_offsets, shift, value, total);
  if (!needs_history(values)) return output;
  record("ShiftItemsBackward", values, output, {offsets, new_offsets},
         [shift, count = values.sym_size(0)](const Backward& b) {
           return Tensors{call::shift_items(b.grad, b.saved[1], b.saved[0], -shift, 0, count)};
         });
  return output;
}

// F.pad in a mode other than "constant": each item grows to its new length, with `left` of the new rows before it.
Tensor extend_items(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, SymInt left,
                    std::string_view mode, MaybeSize total) {
  const char* op = "extend_items";
  TORCH_CHECK_VALUE(mode == "reflect" || mode == "replicate" || mode == "circular", op,
                    ": mode must be 'reflect', 'replicate' or 'circular', but is '", mode, "'.");
  check_plain(op, "values", values, 1);
  const Tensor row = call::positions(new_offsets, total) - left;
  const Tensor last = call::spread(call::lengths(op, offsets, values.sym_size(0)) - 1, new_offsets, row.sym_size(0));
  const Tensor index = mode == "circular"  ? row.remainder((last + 1).clamp_min(1))
                       : mode == "reflect" ? last - (last - row.abs()).abs()
                                           : row.clamp_min(0).minimum(last);
  return call::gather(values, offsets, index, new_offsets, Bounds::kStrict);
}

// The rows of each of an item's `bins` bins in adaptive pooling, as items. Neighbouring bins may share a row.
std::tuple<Tensor, Tensor, Tensor> bin_items(const Tensor& values, const Tensor& offsets, SymInt bins) {
  const char* op = "bin_items";
  check_plain(op, "values", values, 1);
  TORCH_CHECK_VALUE(bins >= 1 && bins <= INT32_MAX, op, ": bins must be from 1 to 2^31 - 1, but is ", bins, ".");
  const Tensor lengths = call::lengths(op, offsets, values.sym_size(0), 1).unsqueeze(1);
  const Tensor edges = at::arange(bins + 1, lengths.options()) * lengths;
  const Tensor firsts = edges.slice(1, 0, -1).div(bins, "floor"),
               ends = (edges.slice(1, 1) + (bins - 1)).div(bins, "floor");
  const Tensor bin_offsets = call::offsets((ends - firsts).flatten());
  const Tensor starts = (offsets.slice(0, 0, -1).unsqueeze(1) + firsts).flatten();
  return {call::take_windows(values, starts, bin_offsets, std::nullopt), bin_offsets, firsts.flatten()};
}

}  // namespace

Tensor call::take_windows(const Tensor& values, const Tensor& starts, const Tensor& offsets, MaybeSize total) {
  return Operator<ragged::take_windows>::call(values, starts, offsets, std::move(total));
}

Tensor call::take_steps(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets,
                        const MaybeTensor& firsts, int64_t step, MaybeSize total) {
  return Operator<steps<false>>::call(values, offsets, new_offsets, firsts, step, std::move(total));
}

Tensor call::shift_items(const Tensor& values, const Tensor& offsets, const Tensor& new_offsets, SymInt shift,
                         const Scalar& value, MaybeSize total) {
  return Operator<ragged::shift_items>::call(values, offsets, new_offsets, std::move(shift), value, std::move(total));
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<take_windows>::define(
      library, "take_windows(Tensor values, Tensor starts, Tensor offsets, SymInt? total_length=None) -> Tensor",
      take_windows_with_history, {kMayWait});
  Operator<add_windows>::define(
      library, "_add_windows(Tensor values, Tensor starts, Tensor offsets, SymInt total_length) -> Tensor",
      add_windows_with_history);
  const std::string of_steps =
      "(Tensor values, Tensor offsets, Tensor new_offsets, Tensor? firsts=None, int step=1, "
      "SymInt? total_length=None) -> Tensor";
  Operator<steps<false>>::define(library, ("take_steps" + of_steps).c_str(), steps_with_history<false>, {kMayWait});
  Operator<steps<true>>::define(library, ("_put_steps" + of_steps).c_str(), steps_with_history<true>, {kMayWait});
  Operator<shift_items>::define(library,
                                "shift_items(Tensor values, Tensor offsets, Tensor new_offsets, SymInt shift=0, "
                                "Scalar value=0, SymInt? total_length=None) -> Tensor",
                                shift_items_with_history, {kMayWait});
  define_composite(library,
                   "extend_items(Tensor values, Tensor offsets, Tensor new_offsets, SymInt left, str mode, "
                   "SymInt? total_length=None) -> Tensor",
                   extend_items);
  define_composite(library,
                   "bin_items(Tensor values, Tensor offsets, SymInt bins) -> (Tensor values, Tensor offsets, "
                   "Tensor firsts)",
                   bin_items);
}

}  // namespace ragged
