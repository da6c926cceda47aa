// Operators that move whole runs of rows: slicing, padding, turning, picking and joining items.
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "ops/copying.h"
#include "ops/items.h"
#include "ops/join.h"
#include "ops/operator.h"

namespace ragged {
namespace {

using Ragged = std::tuple<Tensor, Tensor>;
using MaybeSize = std::optional<SymInt>;

// See StridePlan. Without offsets, all rows are one item, from which runs of rows are taken.
Tensor stride_rows(const Tensor& values, const MaybeTensor& offsets, const Tensor& out_offsets, MaybeSize total,
                   const MaybeTensor& firsts, SymInt first, int64_t step, bool inverse, const Scalar& value) {
  const char* op = "_stride_rows";
  check_plain(op, "values", values, 1);
  check_same_device(op, "values", values, "offsets", out_offsets);
  const Fill fill("pad_items", "value", value, values.scalar_type());
  const CheckedOffsets items(op, values, offsets ? *offsets : single_item(values.size(0), values.device()));
  const CheckedOffsets out(op, out_offsets, checked_total(op, total));
  IndexVector starts;
  if (firsts) {
    check_same_device(op, "values", values, "firsts", *firsts);
    starts = IndexVector(op, "firsts", *firsts);
  }
  TORCH_CHECK(
      step != 0 && step != INT64_MIN && (offsets ? items.items == out.items : firsts && !inverse && step == 1) &&
          (!firsts || starts.size() == out.items),
      op, ": the step ", step, " or the numbers of items, ", items.items, " and ", out.items, ", are not valid.");
  Tensor output = allocate(op, shape_of({out.total}, values, 1), values.options());
  Sources sources;
  run_plan(StridePlan{{{sources.rows(values), items}, out}, starts, first.expect_int(), step, inverse}, output,
           elements_from(values, 1), fill);
  return output;
}

// The adjoint of taking runs: adds item i to the rows from firsts[i] on, of `total` rows of zeros.
Tensor add_items(const Tensor& values, const Tensor& offsets, const Tensor& firsts, SymInt total) {
  const char* op = "_add_items";
  const CheckedBatch batch(op, values, offsets, values.scalar_type());
  check_same_device(op, "values", values, "firsts", firsts);
  const IndexVector starts(op, "firsts", firsts);
  TORCH_CHECK(starts.size() == batch.offsets.items, op, ": there are ", batch.offsets.items, " items, but ",
              starts.size(), " firsts.");
  if (batch.on_host() && batch.width > 0) {
    const Tensor output = batch.allocate({checked_size(op, "total", total)}, batch.dtype);
    if (cpu::place_items(batch, starts, output.size(0), output.mutable_data_ptr())) return output;
  }
  const int64_t taken = batch.offsets.total;
  const Tensor rows = call::spread(firsts, offsets, taken).add(call::positions(offsets, taken));
  return call::scatter_add(values, std::nullopt, rows, std::nullopt, Bounds::kSkip, total);
}

Tensor add_items_with_history(const Tensor& values, const Tensor& offsets, const Tensor& firsts, SymInt total) {
  Tensor output = Operator<add_items>::below_autograd(values, offsets, firsts, total);
  if (!needs_history(values)) return output;
  record("AddItemsBackward", values, output, {offsets, firsts}, [taken = values.sym_size(0)](const Backward& b) {
    return Tensors{Operator<stride_rows>::call(b.grad, std::nullopt, b.saved[0], taken, b.saved[1], 0, 1, false, 0)};
  });
  return output;
}

Tensor stride_rows_with_history(const Tensor& values, const MaybeTensor& offsets, const Tensor& out_offsets,
                                MaybeSize total, const MaybeTensor& firsts, SymInt first, int64_t step, bool inverse,
                                const Scalar& value) {
  Tensor output =
      Operator<stride_rows>::below_autograd(values, offsets, out_offsets, total, firsts, first, step, inverse, value);
  if (!needs_history(values)) return output;
  record("StrideRowsBackward", values, output, {offsets.value_or(Tensor()), out_offsets, firsts.value_or(Tensor())},
         [first, step, inverse, total = values.sym_size(0)](const Backward& b) {
           const Tensor &offsets = b.saved[0], &out = b.saved[1], &firsts = b.saved[2];
           if (!offsets.defined()) return Tensors{Operator<add_items>::call(b.grad, out, firsts, total)};
           return Tensors{
               Operator<stride_rows>::call(b.grad, out, offsets, total, if_defined(firsts), first, step, !inverse, 0)};
         });
  return output;
}

Tensor lengths_of(const char* op, const Tensor& values, const Tensor& offsets, const SymInt& minimum = 0) {
  check_plain(op, "values", values, 1);
  return call::lengths(op, offsets, values.sym_size(0), minimum);
}

// A bound of a slice, brought into each item by Python's rules. `lowest` is -1 for a negative step, and else 0.
Tensor clipped(const SymInt& bound, const Tensor& lengths, int64_t lowest) {
  return bound < 0 ? (lengths + bound).clamp_min(lowest) : (lowest ? lengths + lowest : lengths).clamp_max(bound);
}

Tensor clipped(const Tensor& bound, const Tensor& lengths, int64_t lowest) {
  check_index_dtype("slice", "a bound", bound);
  TORCH_CHECK(bound.dim() == 0 || (bound.dim() == 1 && expect_equal(bound.sym_size(0), lengths.sym_size(0))),
              "slice: a bound must hold one number for each of the ", lengths.sym_size(0), " items, but has shape ",
              bound.sym_sizes(), ".");
  return at::where(bound.lt(0), (lengths + bound).clamp_min(lowest), (lengths + lowest).minimum(bound));
}

template <class Bound>
Ragged slice(const Tensor& values, const Tensor& offsets, Bound start, Bound stop, int64_t step) {
  TORCH_CHECK_VALUE(step != 0, "slice: step must not be 0.");
  step = greater(step, -INT64_MAX);
  const Tensor lengths = lengths_of("slice", values, offsets);
  const int64_t lowest = step < 0 ? -1 : 0;
  const Tensor first = start ? clipped(*start, lengths, lowest) : step < 0 ? lengths - 1 : Tensor();
  Tensor counts = stop ? clipped(*stop, lengths, lowest) : step > 0 ? lengths : Tensor();
  if (first.defined())
    counts = (step > 0 ? counts - first : counts.defined() ? first - counts : first + 1).clamp_min(0);
  if (step != 1 && step != -1) counts = (counts - 1).div(std::abs(step), "floor") + 1;
  const Tensor out = call::offsets(counts);
  return {Operator<stride_rows>::call(values, offsets, out, std::nullopt, if_defined(first), 0, step, false, 0), out};
}

Ragged pad_items(const Tensor& values, const Tensor& offsets, SymInt left, SymInt right, const Scalar& value) {
  const char* op = "pad_items";
  const SymInt cropped = checked_sum(op, -left.min(0).max(-INT64_MAX), -right.min(0).max(-INT64_MAX));
  const Tensor lengths = lengths_of(op, values, offsets, cropped);
  const SymInt added = checked_sum(op, left, right);
  checked_sum(op, added, values.sym_size(0));
  const Tensor out = call::offsets(lengths + added);
  const SymInt total = values.sym_size(0) + lengths.sym_size(0) * added;
  return {Operator<stride_rows>::call(values, offsets, out, total, std::nullopt, -left, 1, false, value), out};
}

Ragged pick_items(const Tensor& values, const Tensor& offsets, const Tensor& index) {
  const char* op = "pick_items";
  const Tensor lengths = lengths_of(op, values, offsets);
  const bool is_mask = index.scalar_type() == at::kBool;
  if (!is_mask) check_index_dtype(op, "index", index);
  TORCH_CHECK_INDEX(index.dim() == 1 && (!is_mask || expect_equal(index.sym_size(0), lengths.sym_size(0))), op,
                    ": index must be 1-D, and a mask must cover the ", lengths.sym_size(0), " items, but it has shape ",
                    index.sym_sizes(), ".");
  const c10::List<MaybeTensor> chosen{is_mask ? index.nonzero().select(1, 0) : index};
  const Tensor out = call::offsets(lengths.index(chosen)), firsts = offsets.slice(0, 0, -1).index(chosen);
  return {Operator<stride_rows>::call(values, std::nullopt, out, std::nullopt, firsts, 0, 1, false, 0), out};
}

Tensor turn(const char* op, const Tensor& values, const Tensor& offsets, bool flip, int64_t shift) {
  const CheckedOffsets items(op, values, offsets);
  Tensor output = allocate(op, values.sym_sizes(), values.options());
  Sources sources;
  run_plan(TurnPlan{{{sources.rows(values), items}, items}, flip, shift}, output, elements_from(values, 1));
  return output;
}

Tensor flip(const Tensor& values, const Tensor& offsets) {
  return turn("flip", values, offsets, true, 0);
}

Tensor roll(const Tensor& values, const Tensor& offsets, SymInt shift) {
  TORCH_CHECK(shift != INT64_MIN, "roll: shift ", shift, " overflows int64.");
  return turn("roll", values, offsets, false, shift.guard_int(__FILE__, __LINE__));
}

Tensor flip_with_history(const Tensor& values, const Tensor& offsets) {
  Tensor output = Operator<flip>::below_autograd(values, offsets);
  if (!needs_history(values)) return output;
  record("FlipBackward", values, output, offsets,
         [](const Backward& b) { return Tensors{Operator<flip>::call(b.grad, b.saved[0])}; });
  return output;
}

Tensor roll_with_history(const Tensor& values, const Tensor& offsets, SymInt shift) {
  Tensor output = Operator<roll>::below_autograd(values, offsets, shift);
  if (!needs_history(values)) return output;
  record("RollBackward", values, output, offsets,
         [shift](const Backward& b) { return Tensors{Operator<roll>::call(b.grad, b.saved[0], -shift)}; });
  return output;
}

Ragged cat_items(at::TensorList values, at::TensorList offsets) {
  const char* op = "cat_items";
  TORCH_CHECK(values.size() == offsets.size(), op, ": got ", values.size(), " values tensors, but ", offsets.size(),
              " offsets.");
  const Joined joined = check_items(op, values, 0, /*skip_placeholders=*/false);
  Tensors lengths;
  for (size_t i = 0; i < values.size(); ++i) {
    check_same_device(op, "values", values[i], "offsets", offsets[i]);
    lengths.push_back(lengths_of(op, values[i], offsets[i]));
    TORCH_CHECK(lengths[i].numel() == lengths[0].numel(), op, ": batch 0 has ", lengths[0].numel(),
                " items, but batch ", i, " has ", lengths[i].numel(), ".");
  }
  const Tensor out = call::offsets(at::stack(lengths, 1).flatten());
  const IndexVector starts(op, "offsets", at::stack(offsets, 1).flatten());
  const Tensor joined_offsets = out.slice(0, 0, std::nullopt, values.size()).clone(at::MemoryFormat::Contiguous);
  const Tensor output = allocate(op, joined.shape, joined.options);
  Sources sources;
  InterleavePlan plan{{}, {}, starts, {{out.const_data_ptr()}, out.numel() - 1, output.size(0)}};
  sources.list(values, 0, output, plan.batches);
  run_plan(plan, output, elements_from(output, 1));
  return {output, joined_offsets};
}

Ragged cat_items_with_history(at::TensorList values, at::TensorList offsets) {
  const auto [output, out] = Operator<cat_items>::below_autograd(values, offsets);
  if (!needs_history(values)) return {output, out};
  Tensors saved = offsets.vec();
  saved.push_back(out);
  record("CatItemsBackward", values, output, saved, [totals = sizes_along(values, 0)](const Backward& b) {
    Tensors grads(totals.size());
    MaybeTensor firsts;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (b.needs[i])
        grads[i] = Operator<stride_rows>::call(b.grad, b.saved.back(), b.saved[i], totals[i], firsts, 0, 1, false, 0);
      if (i + 1 == grads.size()) break;
      const Tensor lengths = call::lengths("cat_items", b.saved[i], totals[i]);
      firsts = firsts ? *firsts + lengths : lengths;
    }
    return grads;
  });
  return {output, out};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<stride_rows>::define(
      library,
      "_stride_rows(Tensor values, Tensor? offsets, Tensor out_offsets, SymInt? total, Tensor? firsts, "
      "SymInt first, int step, bool inverse, Scalar value) -> Tensor",
      stride_rows_with_history);
  Operator<add_items>::define(library,
                              "_add_items(Tensor values, Tensor offsets, Tensor firsts, SymInt total) -> Tensor",
                              add_items_with_history);
  define_composite(library,
                   "slice(Tensor values, Tensor offsets, SymInt? start=None, SymInt? stop=None, int step=1) -> (Tensor "
                   "values, Tensor offsets)",
                   slice<MaybeSize>);
  define_composite(library,
                   "slice.Tensor(Tensor values, Tensor offsets, Tensor? start, Tensor? stop, int step=1) -> (Tensor "
                   "values, Tensor offsets)",
                   slice<const MaybeTensor&>);
  define_composite(library,
                   "pad_items(Tensor values, Tensor offsets, SymInt left, SymInt right, Scalar value=0) -> (Tensor "
                   "values, Tensor offsets)",
                   pad_items);
  define_composite(library,
                   "pick_items(Tensor values, Tensor offsets, Tensor index) -> (Tensor values, Tensor offsets)",
                   pick_items);
  Operator<flip>::define(library, "flip(Tensor values, Tensor offsets) -> Tensor", flip_with_history);
  Operator<roll>::define(library, "roll(Tensor values, Tensor offsets, SymInt shift) -> Tensor", roll_with_history);
  Operator<cat_items>::define(library,
                              "cat_items(Tensor[] values, Tensor[] offsets) -> (Tensor values, Tensor offsets)",
                              cat_items_with_history);
}

}  // namespace ragged
