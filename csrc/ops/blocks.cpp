// Items that differ in several dims: joining them, and the way to and from their padded form.
#include "ops/blocks.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>

#include "ops/copying.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

void check_table(const char* op, const Tensor& sizes) {
  check_plain(op, "sizes", sizes, 0);
  check_index_dtype(op, "sizes", sizes);
  TORCH_CHECK(sizes.dim() == 2 && sizes.size(1) >= 1 && sizes.size(1) <= kMaxBlockDims, op,
              ": sizes must have a row for each item and 1 to ", kMaxBlockDims, " columns, but has shape ",
              sizes.sizes(), ".");
}

struct CheckedBlocks : Blocks {
  CheckedBlocks(const char* op, const Tensor& given, at::IntArrayRef padded, std::optional<int64_t> total) : Blocks{} {
    const Tensor starts = block_offsets(op, given);
    table = IndexVector(op, "sizes", given.flatten());
    sizes = table, dims = given.size(1);
    TORCH_CHECK(static_cast<int64_t>(padded.size()) == dims, op, ": sizes has ", dims,
                " columns, but the padded sizes are ", padded, ".");
    std::copy(padded.begin(), padded.end(), extents);
    for (int64_t i = 0; checks_on_host(given.device()) && i < table.size(); ++i) {
      TORCH_CHECK(sizes[i] <= extents[i % dims], op, ": item ", i / dims, " has size ", sizes[i], " in column ",
                  i % dims, ", but the padded sizes are ", padded, ".");
    }
    const CheckedOffsets rows(op, starts, total, "the running sum of the items' sizes");
    offsets = rows, kept = rows.tensor;
  }

  IndexVector table;
  Tensor kept;
};

Tensor pad_blocks(const Tensor& values, const Tensor& sizes, int64_t dim, c10::SymIntArrayRef padded_sizes,
                  const Scalar& padding_value) {
  const char* op = "pad_blocks";
  check_plain(op, "values", values, 1);
  check_same_device(op, "values", values, "sizes", sizes);
  TORCH_CHECK_INDEX(within(dim, values.dim()), op, ": dim ", dim, " is not a dim of the shape ", values.sizes(), ".");
  for (const SymInt& size : padded_sizes) checked_size(op, "a padded size", size);
  const CheckedBlocks blocks(op, sizes, C10_AS_INTARRAYREF_SLOW(padded_sizes), values.size(dim));
  const Fill fill(op, "padding_value", padding_value, values.scalar_type());
  Shape shape = shape_of({blocks.offsets.items}, values, 0);
  shape.insert(shape.erase(shape.begin() + dim + 1), padded_sizes.begin(), padded_sizes.end());
  const Tensor padded = allocate(op, shape, values.options());
  Sources sources;
  const int64_t lines = checked_product(op, values.sizes().slice(0, dim));
  const int64_t runs = checked_product(op, padded.sizes().slice(0, dim + blocks.dims));
  run_plan(PadBlocksPlan{blocks, sources.rows(values, dim), lines, runs}, padded, elements_from(values, dim + 1), fill);
  return padded;
}

Tensor unpad_blocks(const Tensor& given, const Tensor& sizes, int64_t dim, std::optional<SymInt> total_length) {
  const char* op = "unpad_blocks";
  check_plain(op, "padded", given, 2);
  check_table(op, sizes);
  check_same_device(op, "padded", given, "sizes", sizes);
  const int64_t first = lesser(dim, given.dim()) + 1, end = first + sizes.size(1);
  TORCH_CHECK(dim >= 0 && end <= given.dim() && given.size(0) == sizes.size(0), op, ": sizes of shape ", sizes.sizes(),
              " and dim ", dim, " do not fit the padded shape ", given.sizes(), ".");
  const CheckedBlocks blocks(op, sizes, given.sizes().slice(first, end - first), checked_total(op, total_length));
  Shape shape = shape_of({}, given, 1);
  shape.insert(shape.erase(shape.begin() + dim, shape.begin() + end - 1), blocks.offsets.total);
  const Tensor values = allocate(op, shape, given.options());
  const bool flat = flat_stride(given, 1, first) && flat_stride(given, end, given.dim());
  const Tensor padded = flat ? given : dense_as(given, given.scalar_type());
  const int64_t bytes = padded.itemsize();
  UnpadBlocksPlan plan{blocks,
                       static_cast<const char*>(padded.const_data_ptr()),
                       padded.stride(0) * bytes,
                       *flat_stride(padded, 1, first) * bytes,
                       *flat_stride(padded, end, padded.dim()) * bytes,
                       {}};
  for (int64_t d = first; d < end; ++d) plan.strides[d - first] = padded.stride(d) * bytes;
  run_plan(plan, values, elements_from(padded, end));
  return values;
}

Tensor pad_blocks_with_history(const Tensor& values, const Tensor& sizes, int64_t dim, c10::SymIntArrayRef padded_sizes,
                               const Scalar& padding_value) {
  Tensor padded = Operator<pad_blocks>::below_autograd(values, sizes, dim, padded_sizes, padding_value);
  if (!needs_history(values)) return padded;
  record("PadBlocksBackward", values, padded, sizes, [dim, total = values.sym_size(dim)](const Backward& b) {
    return Tensors{Operator<unpad_blocks>::call(b.grad, b.saved[0], dim, total)};
  });
  return padded;
}

Tensor unpad_blocks_with_history(const Tensor& padded, const Tensor& sizes, int64_t dim, std::optional<SymInt> total) {
  Tensor values = Operator<unpad_blocks>::below_autograd(padded, sizes, dim, total);
  if (!needs_history(padded)) return values;
  record("UnpadBlocksBackward", padded, values, sizes,
         [dim, extents = padded.sym_sizes().slice(dim + 1, sizes.sym_size(1).guard_int(__FILE__, __LINE__)).vec()](
             const Backward& b) { return Tensors{Operator<pad_blocks>::call(b.grad, b.saved[0], dim, extents, 0)}; });
  return values;
}

// torch.as_strided on the rows, with sizes, strides and a start for each item.
Tensor take_blocks(const Tensor& values, const Tensor& starts, const Tensor& sizes, const Tensor& strides,
                   std::optional<SymInt> total_length) {
  const char* op = "take_blocks";
  check_plain(op, "values", values, 1);
  check_table(op, sizes);
  check_plain(op, "strides", strides, 0);
  check_same_device(op, "values", values, "sizes", sizes);
  check_same_device(op, "values", values, "strides", strides);
  check_same_device(op, "values", values, "starts", starts);
  const IndexVector firsts(op, "starts", starts), steps(op, "strides", strides.flatten());
  TORCH_CHECK(strides.sizes() == sizes.sizes() && firsts.size() == sizes.size(0), op, ": sizes has shape ",
              sizes.sizes(), ", but strides has ", strides.sizes(), " and starts has ", starts.sizes(), ".");
  const std::vector<int64_t> unbounded(sizes.size(1), INT64_MAX);
  const CheckedBlocks blocks(op, sizes, unbounded, checked_total(op, total_length));
  Sources sources;
  const TakeBlocksPlan plan{blocks, sources.rows(values), firsts, steps};
  for (int64_t item = 0; checks_on_host(values.device()) && item < firsts.size(); ++item) {
    TORCH_CHECK_INDEX(plan.inside(item), op, ": item ", item, ", which starts at row ", firsts[item], ", leaves the ",
                      values.size(0), " rows of the values.");
  }
  const Tensor output = allocate(op, shape_of({blocks.offsets.total}, values, 1), values.options());
  run_plan(plan, output, elements_from(values, 1));
  return output;
}

Tensor take_blocks_with_history(const Tensor& values, const Tensor& starts, const Tensor& sizes, const Tensor& strides,
                                std::optional<SymInt> total) {
  Tensor output = Operator<take_blocks>::below_autograd(values, starts, sizes, strides, total);
  if (!needs_history(values)) return output;
  record("TakeBlocksBackward", values, output, {starts, sizes, strides},
         [count = values.sym_size(0), rows = output.sym_size(0)](const Backward& b) {
           const Tensor numbers = at::arange(count, b.grad.options().dtype(at::kLong));
           const Tensor taken = Operator<take_blocks>::call(numbers, b.saved[0], b.saved[1], b.saved[2], rows);
           return Tensors{call::scatter_add(b.grad, std::nullopt, taken, std::nullopt, Bounds::kSkip, count)};
         });
  return output;
}

// Joins the tensors along `dims`, which become one dim in the place of the first.
Tensor join_blocks(at::TensorList tensors, at::IntArrayRef dims) {
  const char* op = "join_blocks";
  static const auto cat = c10::Dispatcher::singleton().findSchemaOrThrow("ragged::cat", "");
  TORCH_CHECK(!tensors.empty() && !dims.empty(), op, ": expected at least one tensor and one dim.");
  const int64_t rank = tensors[0].dim(), first = dims.front(), last = first + dims.size() - 1;
  TORCH_CHECK_INDEX(first >= 0 && dims.back() < rank &&
                        std::adjacent_find(dims.begin(), dims.end(), std::greater_equal()) == dims.end(),
                    op, ": dims must increase within the ", rank, " dims of an item, but is ", dims, ".");
  std::vector<int64_t> together(dims.size());
  std::iota(together.begin(), together.end(), first);
  Tensors flat;
  for (const Tensor& item : tensors) {
    TORCH_CHECK(item.dim() == rank, op, ": item ", flat.size(), " has shape ", item.sym_sizes(), ", but item 0 has ",
                rank, " dims.");
    flat.push_back((dims.back() == last ? item : item.movedim(dims, together)).flatten(first, last));
  }
  return cat.typed<Tensor(at::TensorList, int64_t)>().call(flat, first);
}

Tensor offsets_of_blocks(const Tensor& sizes) {
  return block_offsets("block_offsets", sizes);
}

}  // namespace

Tensor block_offsets(const char* op, const Tensor& sizes) {
  check_table(op, sizes);
  if (!checks_on_host(sizes.device())) {
    const Tensor sound = sizes.ge(0).all().logical_and(sizes.to(at::kDouble).prod(1).sum().lt(9.2e18));
    at::_assert_async(sound, "device-side assert: a size is negative or too large");
    return call::offsets(sizes.prod(1));
  }
  const IndexVector table(op, "sizes", sizes.flatten());
  const int64_t items = sizes.size(0), dims = sizes.size(1);
  const Tensor counts = staging_table(items, at::kCPU);
  int64_t *out = counts.mutable_data_ptr<int64_t>(), shape[kMaxBlockDims];
  for (int64_t item = 0; item < items; ++item) {
    for (int64_t d = 0; d < dims; ++d) {
      shape[d] = table[item * dims + d];
      TORCH_CHECK(shape[d] >= 0, op, ": sizes must not be negative, but item ", item, " has ", shape[d], ".");
    }
    out[item] = checked_product(op, at::IntArrayRef(shape, dims));
  }
  return call::offsets(counts);
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<offsets_of_blocks>::define(library, "block_offsets(Tensor sizes) -> Tensor");
  Operator<pad_blocks>::define(
      library,
      "pad_blocks(Tensor values, Tensor sizes, int dim, SymInt[] padded_sizes, Scalar padding_value=0) -> Tensor",
      pad_blocks_with_history);
  Operator<unpad_blocks>::define(
      library, "unpad_blocks(Tensor padded, Tensor sizes, int dim, SymInt? total_length=None) -> Tensor",
      unpad_blocks_with_history, {kMayWait});
  Operator<take_blocks>::define(
      library,
      "take_blocks(Tensor values, Tensor starts, Tensor sizes, Tensor strides, SymInt? total_length=None) -> Tensor",
      take_blocks_with_history, {kMayWait});
  define_composite(library, "join_blocks(Tensor[] tensors, int[] dims) -> Tensor", join_blocks);
}

}  // namespace ragged
