// Operators that move whole runs of rows: slicing, padding, turning, picking and joining items.
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "ops/copying.h"
#include "ops/items.h"
#include "ops/join.h"
#include "ops/operator.h"
#include "ops/windows.h"

namespace ragged {
namespace {

using Ragged = std::tuple<Tensor, Tensor>;
using MaybeSize = std::optional<SymInt>;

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
  return {call::take_steps(values, offsets, out, if_defined(first), step, std::nullopt), out};
}

Ragged pad_items(const Tensor& values, const Tensor& offsets, SymInt left, SymInt right, const Scalar& value) {
  const char* op = "pad_items";
  const SymInt cropped = checked_sum(op, -left.min(0).max(-INT64_MAX), -right.min(0).max(-INT64_MAX));
  const Tensor lengths = lengths_of(op, values, offsets, cropped);
  const SymInt added = checked_sum(op, left, right);
  checked_sum(op, added, values.sym_size(0));
  const Tensor out = call::offsets(lengths + added);
  const SymInt total = values.sym_size(0) + lengths.sym_size(0) * added;
  return {call::shift_items(values, offsets, out, left, value, total), out};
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
  return {call::take_windows(values, firsts, out, std::nullopt), out};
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
      if (b.needs[i]) grads[i] = call::take_steps(b.grad, b.saved.back(), b.saved[i], firsts, 1, totals[i]);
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
