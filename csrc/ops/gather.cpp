// Taking rows or elements of each item by index, and the adjoint, which adds them back.
#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "ops/copying.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// An index into the items of a batch with `total` rows, each shaped as those of `like`.
struct CheckedLookup : Lookup {
  CheckedLookup(const Tensor& like, int64_t total, const MaybeTensor& item_offsets, const Tensor& given,
                const MaybeTensor& index_offsets, int64_t mode)
      : op(Bounds(mode) == Bounds::kWrapNegative ? "select" : "gather"),
        items(op, item_offsets ? *item_offsets : single_item(total, like.device()), total),
        groups(op, index_offsets ? *index_offsets : single_item(rows_of(given), like.device()), rows_of(given),
               "index_offsets"),
        tensor(given.contiguous()) {
    TORCH_CHECK(within(mode, 3), op, ": bounds must be 0, 1 or 2, but is ", mode, ".");
    check_index_dtype(op, "index", given);
    check_same_device(op, "values", like, "index", given);
    check_same_device(op, "values", like, "offsets", items.tensor);
    check_same_device(op, "values", like, "index_offsets", groups.tensor);
    TORCH_CHECK(items.items == groups.items, op, ": the values have ", items.items, " items, but the index has ",
                groups.items, ".");
    TORCH_CHECK(given.dim() == 1 || given.sizes().slice(1) == like.sizes().slice(1), op,
                ": index must be 1-D or have rows ", "like those of the values, but the shapes are ", given.sizes(),
                " and ", like.sizes(), ".");
    items.check_on_device();
    groups.check_on_device();
    static_cast<Lookup&>(*this) = {
        groups, {tensor.const_data_ptr(), tensor.scalar_type() == at::kInt}, given.dim() > 1, Bounds(mode)};
  }

  int64_t rows_of(const Tensor& given) const {
    check_plain(op, "index", given, 1);
    return given.size(0);
  }

  // On the CPU.
  void check_range() const {
    const Lookup lookup = *this;
    const int64_t width = elements_from(tensor, 1);
    for (int64_t item = 0; item < items.items && bounds != Bounds::kSkip; ++item) {
      const int64_t length = items.length(item);
      for (int64_t i = lookup.offsets[item] * width, end = lookup.offsets[item + 1] * width; i < end; ++i) {
        TORCH_CHECK_INDEX(within(lookup.row(i, length), length), op, ": index ", index[i], " is out of range for item ",
                          item, ", which has ", length, " rows.");
      }
    }
  }

  // On a GPU: the rows within the whole batch, and `total` for each index that is skipped.
  Tensor batch_rows() const {
    const auto spread = [&](const Tensor& each) {
      return per_row(call::spread(each.to(at::kLong), groups.tensor, groups.total), tensor);
    };
    const Tensor lengths = spread(items.tensor.diff());
    const Tensor rows = bounds == Bounds::kWrapNegative ? at::where(tensor.lt(0), tensor + lengths, tensor) : tensor;
    const Tensor valid = rows.ge(0).logical_and_(rows.lt(lengths));
    if (bounds != Bounds::kSkip)
      at::_assert_async(valid.all(), "device-side assert: an index is out of range for its item");
    return at::where(valid, rows + spread(items.tensor.slice(0, 0, -1)), items.total);
  }

  const char* op;
  CheckedOffsets items;
  CheckedOffsets groups;
  Tensor tensor;
};

Tensor gather_rows(const Tensor& values, const MaybeTensor& offsets, const Tensor& index,
                   const MaybeTensor& index_offsets, int64_t bounds) {
  check_plain("gather", "values", values, 1);
  const CheckedLookup lookup(values, values.size(0), offsets, index, index_offsets, bounds);
  const bool on_host = checks_on_host(values.device());
  const int64_t width = elements_from(values, 1);
  Tensor output = allocate(lookup.op, shape_of({index.size(0)}, values, 1), values.options());
  if (lookup.per_element && width == 0) return output;  // the index has no elements, which a plan would read
  if (lookup.per_element || width == 1) {
    const Tensor dense = dense_as(values, values.scalar_type());
    if (!On(values.device())
             ->items.gather_elements({lookup.items, width, dense.scalar_type(), dense.const_data_ptr()}, lookup,
                                     output.mutable_data_ptr()))
      lookup.check_range();
    return output;
  }
  if (on_host) lookup.check_range();
  Sources sources;
  run_plan(GatherRowsPlan{{sources.rows(values), lookup.items}, lookup}, output, width);
  return output;
}

Tensor scatter_rows(const Tensor& source, const MaybeTensor& offsets, const Tensor& index,
                    const MaybeTensor& index_offsets, int64_t bounds, SymInt total_rows) {
  const char* op = "scatter_add";
  check_plain(op, "source", source, 1);
  const int64_t total = checked_size(op, "total", total_rows), width = elements_from(source, 1);
  const CheckedLookup lookup(source, total, offsets, index, index_offsets, bounds);
  const auto dtype = source.scalar_type();
  TORCH_CHECK((is_kernel_float(dtype) || source.is_complex()) && source.size(0) == index.size(0), op,
              ": source must be floating point with a row for ", "each row of index, but is ", dtype, " of shape ",
              source.sizes(), ".");
  const Tensor wide = dense_as(source, at::toOpMathType(dtype));
  if (!checks_on_host(source.device()) && at::globalContext().deterministicAlgorithms()) {
    // The kernel adds atomically, as that of torch's gather does, and index_put_ in a fixed order. Skipped indices land
    // in a spare row.
    const Tensor rows = lookup.batch_rows(),
                 sums = wide.new_zeros_symint(shape_of({checked_sum(op, total, 1)}, wide, 1));
    if (lookup.per_element) {
      const Tensor places = rows.reshape({rows.size(0), width}) * width + at::arange(width, rows.options());
      sums.view(-1).index_put_({places.flatten()}, wide.flatten(), /*accumulate=*/true);
    } else {
      sums.index_put_({rows}, wide, /*accumulate=*/true);
    }
    return dense_as(sums.slice(0, 0, total), dtype);
  }
  const Tensor sums = allocate(op, shape_of({total}, wide, 1), wide.options());
  if (width > 0 && !On(source.device())
                        ->items.scatter_add({lookup.items, width, wide.scalar_type(), wide.const_data_ptr()}, lookup,
                                            sums.mutable_data_ptr()))
    lookup.check_range();
  return dense_as(sums, dtype);
}

// The derivative of each of the two is the other, on the same index.
void record_adjoint(bool of_gather, const Tensor& input, const Tensor& output, const MaybeTensor& offsets,
                    const Tensor& index, const MaybeTensor& index_offsets, int64_t mode) {
  if (!needs_history(input)) return;
  record(of_gather ? "GatherBackward" : "ScatterAddBackward", input, output,
         {offsets.value_or(Tensor()), index, index_offsets.value_or(Tensor())},
         [of_gather, bounds = Bounds(mode), total = input.sym_size(0)](const Backward& b) {
           const MaybeTensor offsets = if_defined(b.saved[0]), groups = if_defined(b.saved[2]);
           return Tensors{of_gather ? call::scatter_add(b.grad, offsets, b.saved[1], groups, bounds, total)
                                    : call::gather(b.grad, offsets, b.saved[1], groups, bounds)};
         });
}

Tensor gather(const Tensor& values, const Tensor& offsets, const Tensor& index, const Tensor& index_offsets) {
  return call::gather(values, offsets, index, index_offsets, Bounds::kStrict);
}

Tensor select_each(const Tensor& values, const Tensor& offsets, const Tensor& index) {
  TORCH_CHECK(index.dim() == 1, "select: index must hold one number for each item, but has shape ", index.sym_sizes(),
              ".");
  return call::gather(values, offsets, index, call::even_offsets(index.sym_size(0), 1, index), Bounds::kWrapNegative);
}

Tensor select(const Tensor& values, const Tensor& offsets, SymInt index) {
  check_plain("select", "offsets", offsets, 1);
  return select_each(values, offsets, offsets.new_full_symint({(offsets.sym_size(0) - 1).max(0)}, index, at::kLong));
}

std::tuple<Tensor, Tensor> keep_rows(const Tensor& values, const Tensor& offsets, const Tensor& mask) {
  const char* op = "keep_rows";
  check_plain(op, "values", values, 1);
  TORCH_CHECK(mask.scalar_type() == at::kBool && mask.dim() == 1 && expect_equal(mask.sym_size(0), values.sym_size(0)),
              op, ": mask must be bool of shape [", values.sym_size(0), "], but is ", mask.scalar_type(), " of shape ",
              mask.sym_sizes(), ".");
  const Tensor kept = call::offsets(call::reduce("sum", mask, offsets));
  return {call::gather(values, std::nullopt, mask.nonzero().select(1, 0), std::nullopt, Bounds::kSkip), kept};
}

}  // namespace

Tensor call::gather(const Tensor& values, const MaybeTensor& offsets, const Tensor& index,
                    const MaybeTensor& index_offsets, Bounds bounds) {
  return Operator<gather_rows>::call(values, offsets, index, index_offsets, static_cast<int64_t>(bounds));
}

Tensor call::scatter_add(const Tensor& source, const MaybeTensor& offsets, const Tensor& index,
                         const MaybeTensor& index_offsets, Bounds bounds, const SymInt& total) {
  return Operator<scatter_rows>::call(source, offsets, index, index_offsets, static_cast<int64_t>(bounds), total);
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<gather_rows>::define(
      library, "_gather(Tensor values, Tensor? offsets, Tensor index, Tensor? index_offsets, int bounds) -> Tensor",
      [](const Tensor& values, const MaybeTensor& offsets, const Tensor& index, const MaybeTensor& groups,
         int64_t bounds) {
        Tensor output = Operator<gather_rows>::below_autograd(values, offsets, index, groups, bounds);
        record_adjoint(true, values, output, offsets, index, groups, bounds);
        return output;
      });
  Operator<scatter_rows>::define(library,
                                 "_scatter_add(Tensor source, Tensor? offsets, Tensor index, Tensor? index_offsets, "
                                 "int bounds, SymInt total) -> Tensor",
                                 [](const Tensor& source, const MaybeTensor& offsets, const Tensor& index,
                                    const MaybeTensor& groups, int64_t bounds, SymInt total) {
                                   Tensor output = Operator<scatter_rows>::below_autograd(source, offsets, index,
                                                                                          groups, bounds, total);
                                   record_adjoint(false, source, output, offsets, index, groups, bounds);
                                   return output;
                                 });
  define_composite(library, "gather(Tensor values, Tensor offsets, Tensor index, Tensor index_offsets) -> Tensor",
                   gather);
  define_composite(library, "select(Tensor values, Tensor offsets, SymInt index) -> Tensor", select);
  define_composite(library, "select.Tensor(Tensor values, Tensor offsets, Tensor index) -> Tensor", select_each);
  define_composite(library, "keep_rows(Tensor values, Tensor offsets, Tensor mask) -> (Tensor values, Tensor offsets)",
                   keep_rows);
}

}  // namespace ragged
