// The maximum or the sum of each window of each item, by torch's dense kernels on tiles.
#include <ATen/OpMathType.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/avg_pool2d_backward.h>
#include <ATen/ops/avg_pool3d.h>
#include <ATen/ops/avg_pool3d_backward.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/max_pool3d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices_backward.h>

#include "ops/items.h"
#include "ops/operator.h"
#include "ops/tiles.h"

namespace ragged {
namespace {

using at::IntArrayRef;

std::tuple<Tensor, Tensor> maxima(const Tiles& tiles, const Tensor& read) {
  const auto pool = read.dim() == 4 ? at::max_pool2d_with_indices : at::max_pool3d_with_indices;
  return pool(read, tiles.size(), tiles.stride(), 0, tiles.dilation(), false);
}

Tensor maxima_adjoint(const Tiles& tiles, const Tensor& written, const Tensor& read) {
  const auto spread = read.dim() == 4 ? at::max_pool2d_with_indices_backward : at::max_pool3d_with_indices_backward;
  return spread(written, read, tiles.size(), tiles.stride(), 0, tiles.dilation(), false,
                std::get<1>(maxima(tiles, read)));
}

// The elements of `other` at the maxima of `read`.
Tensor at_maxima(const Tiles& tiles, const Tensor& other, const Tensor& read) {
  const Tensor indices = std::get<1>(maxima(tiles, read));
  return other.flatten(2).gather(2, indices.flatten(2)).view_as(indices);
}

// Where a whole window is -inf, torch picks its first real place. So those must beat the padding.
Tensor above_padding(const Tensor& values) {
  if (values.is_cpu() && (values.numel() == 0 || values.min().item<double>() > -INFINITY)) return values;
  return values.nan_to_num(NAN, INFINITY);
}

// Linear in `source`. With `maxima_of`, a window takes the place where that is largest, and without it all places.
Tensor pool(const Tensor& source, const MaybeTensor& maxima_of, const Tensor& sizes, const Tensor& new_sizes,
            IntArrayRef size, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool adjoint,
            std::optional<SymInt> total_length) {
  const char* op = maxima_of ? "max_pool" : "sum_pool";
  check_plain(op, "values", source, 0);
  TORCH_CHECK(source.dim() == 2 && is_kernel_float(source.scalar_type()), op,
              ": values must be floating-point, of shape (rows, channels), but are ", source.scalar_type(),
              " of shape ", source.sizes(), ".");
  const Window window(op, size, stride, padding, dilation);
  TORCH_CHECK_VALUE(maxima_of || window.dilation == (Triple{1, 1, 1}), op, ": there is no dilation, but got ", dilation,
                    ".");
  const int64_t channels = source.size(1);
  const std::optional<int64_t> total = checked_total(op, total_length), given = source.size(0);
  constexpr int64_t kProductsPerComparison = 8;
  const WindowWork work{channels, channels,
                        checked_product(op, {channels, checked_product(op, size), kProductsPerComparison}), 0, false};
  const Tiles tiles(op, Planes(op, "sizes", sizes, window.rank, adjoint ? total : given),
                    Planes(op, "new_sizes", new_sizes, window.rank, adjoint ? given : total), window, work, source);
  if (maxima_of) check_like(op, "values", *maxima_of, source, {tiles.rows(TileSide::kRead), channels});
  const bool of_itself = maxima_of && maxima_of->is_same(source) && !adjoint, is_3d = window.rank == 3;
  const Tensor rows = dense_as(source, source.scalar_type());
  const Tensor guide = maxima_of && !of_itself ? above_padding(dense_as(*maxima_of, rows.scalar_type())) : rows;
  const Tensor result =
      adjoint ? tiles.sums(channels, rows.options(), std::nullopt) : tiles.results(channels, rows.options());
  for (const Chunk& chunk : channels > 0 ? tiles.chunks() : std::vector<Chunk>{}) {
    const Tensor candidates = maxima_of ? tiles.cut(TileSide::kRead, chunk, guide, -INFINITY) : Tensor();
    if (of_itself) {
      tiles.paste(chunk, std::get<0>(maxima(tiles, candidates)), result);
      continue;
    }
    const Tensor own = tiles.cut(adjoint ? TileSide::kWritten : TileSide::kRead, chunk, rows, 0);
    if (maxima_of) {
      adjoint ? tiles.add(chunk, maxima_adjoint(tiles, own, candidates), result)
              : tiles.paste(chunk, at_maxima(tiles, own, candidates), result);
      continue;
    }
    const Tensor wide = own.to(at::toOpMathType(own.scalar_type()));
    if (adjoint) {
      const auto spread = is_3d ? at::avg_pool3d_backward : at::avg_pool2d_backward;
      const Tensor like = tiles.empty(TileSide::kRead, chunk, channels, wide.options());
      tiles.add(chunk, spread(wide, like, tiles.size(), tiles.stride(), 0, false, true, 1), result);
    } else {
      const auto sum = is_3d ? at::avg_pool3d : at::avg_pool2d;
      tiles.paste(chunk, sum(wide, tiles.size(), tiles.stride(), 0, false, true, 1).to(own.scalar_type()), result);
    }
  }
  return dense_as(result, rows.scalar_type());
}

Tensor pool_with_history(const Tensor& source, const MaybeTensor& maxima_of, const Tensor& sizes,
                         const Tensor& new_sizes, IntArrayRef size, IntArrayRef stride, IntArrayRef padding,
                         IntArrayRef dilation, bool adjoint, std::optional<SymInt> total) {
  Tensor output = Operator<pool>::below_autograd(source, maxima_of, sizes, new_sizes, size, stride, padding, dilation,
                                                 adjoint, total);
  if (!needs_history(source)) return output;
  record("PoolBackward", source, output, {maxima_of.value_or(Tensor()), sizes, new_sizes},
         [size = size.vec(), stride = stride.vec(), padding = padding.vec(), dilation = dilation.vec(), adjoint,
          count = source.sym_size(0)](const Backward& b) {
           return Tensors{Operator<pool>::call(b.grad, if_defined(b.saved[0]), b.saved[1], b.saved[2], size, stride,
                                               padding, dilation, !adjoint, count)};
         });
  return output;
}

Tensor max_pool(const Tensor& values, const Tensor& sizes, const Tensor& new_sizes, IntArrayRef size,
                IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, std::optional<SymInt> total) {
  return Operator<pool>::call(values, values, sizes, new_sizes, size, stride, padding, dilation, false, total);
}

Tensor sum_pool(const Tensor& values, const Tensor& sizes, const Tensor& new_sizes, IntArrayRef size,
                IntArrayRef stride, IntArrayRef padding, std::optional<SymInt> total) {
  const std::vector<int64_t> dilation(size.size(), 1);
  return Operator<pool>::call(values, std::nullopt, sizes, new_sizes, size, stride, padding, dilation, false, total);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<pool>::define(library,
                         "_pool(Tensor source, Tensor? maxima_of, Tensor sizes, Tensor new_sizes, int[] kernel_size, "
                         "int[] stride, int[] padding, int[] dilation, bool adjoint, SymInt? total_length) -> Tensor",
                         pool_with_history, {kMayWait});
  define_composite(library,
                   "max_pool(Tensor values, Tensor sizes, Tensor new_sizes, int[] kernel_size, int[] stride, "
                   "int[] padding, int[] dilation, SymInt? total_length=None) -> Tensor",
                   max_pool);
  define_composite(library,
                   "sum_pool(Tensor values, Tensor sizes, Tensor new_sizes, int[] kernel_size, int[] stride, "
                   "int[] padding, SymInt? total_length=None) -> Tensor",
                   sum_pool);
}

}  // namespace ragged
