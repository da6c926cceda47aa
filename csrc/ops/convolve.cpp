// Convolution and its transpose within each item, by torch's dense kernel on tiles.
#include <ATen/OpMathType.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "ops/items.h"
#include "ops/operator.h"
#include "ops/tiles.h"

namespace ragged {
namespace {

using at::IntArrayRef;
constexpr const char* kConvolve = "convolve";

// The dense convolution of a chunk of tiles, and its two adjoints. The weight is (out, in / groups, *window).
class DenseConvolution {
 public:
  DenseConvolution(const Tiles& tiles, const Tensor& weight, int64_t groups)
      : tiles_(tiles), groups_(groups), as_product_(groups == 1 && tiles.are_single_windows()), shape_(weight.sizes()) {
    const Tensor filters = weight.dim() == 3 ? weight.unsqueeze(2) : weight;
    weight_ = filters.movedim(1, -1).contiguous().movedim(-1, 1);
    if (as_product_) weight_ = weight_.movedim(1, -1).reshape({weight.size(0), 1, 1, -1}).movedim(-1, 1);
    stride_ = as_product_ ? std::vector<int64_t>{1, 1} : tiles.stride();
    dilation_ = as_product_ ? std::vector<int64_t>{1, 1} : tiles.dilation();
    zeros_.assign(stride_.size(), 0);
  }

  Tensor forward(const Tensor& read, const MaybeTensor& bias) const {
    return at::convolution(in_line(read), weight_, bias, stride_, zeros_, dilation_, false, zeros_, groups_);
  }

  Tensor adjoint(const Chunk& chunk, const Tensor& written) const {
    const Tensor like = tiles_.empty(TileSide::kRead, chunk, shape_[1] * groups_, written.options());
    return std::get<0>(backward(like, written, {true, false, false}));
  }

  Tensor weight_adjoint(const Tensor& read, const Tensor& written) const {
    Shape shape(shape_.begin(), shape_.end());
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
    return std::get<1>(backward(read, written, {false, true, false}))
        .movedim(1, -1)
        .reshape_symint(shape)
        .movedim(-1, 1);
  }

 private:
  // Single windows become the places of one line, with all their taps as channels.
  Tensor in_line(const Tensor& tiles) const {
    return as_product_ ? tiles.movedim(1, -1).view({1, 1, tiles.size(0), -1}).movedim(-1, 1) : tiles;
  }

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& read, const Tensor& written,
                                              std::array<bool, 3> wanted) const {
    return at::convolution_backward(in_line(written), in_line(read), weight_, std::nullopt, stride_, zeros_, dilation_,
                                    false, zeros_, groups_, wanted);
  }

  const Tiles& tiles_;
  int64_t groups_;
  bool as_product_;
  at::DimVector shape_;
  Tensor weight_;
  std::vector<int64_t> stride_, dilation_, zeros_;
};

Tensor checked_rows(const char* name, const Tensor& rows, const Tensor& weight, int64_t channels) {
  check_plain(kConvolve, name, rows, 0);
  check_same_device(kConvolve, name, rows, "weight", weight);
  TORCH_CHECK(is_kernel_float(rows.scalar_type()) && rows.scalar_type() == weight.scalar_type(), kConvolve, ": ", name,
              " and weight must have one floating-point dtype, but are ", rows.scalar_type(), " and ",
              weight.scalar_type(), ".");
  TORCH_CHECK(rows.dim() == 2 && rows.size(1) == channels, kConvolve, ": a weight of shape ", weight.sizes(), " needs ",
              name, " of shape (rows, ", channels, "), but got ", rows.sizes(), ".");
  return dense_as(rows, rows.scalar_type());
}

Tiles tiles_for(const Tensor& weight, const Tensor& read, std::optional<int64_t> read_rows, const Tensor& written,
                std::optional<int64_t> written_rows, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                int64_t groups) {
  check_plain(kConvolve, "weight", weight, 3);
  TORCH_CHECK_VALUE(groups >= 1 && weight.numel() > 0 && weight.size(0) % groups == 0, kConvolve,
                    ": a weight of shape ", weight.sizes(), " cannot have ", groups, " groups.");
  const Window window(kConvolve, weight.sizes().slice(2), stride, padding, dilation);
  const WindowWork work{weight.size(1) * groups, weight.size(0), weight.numel(), weight.numel() * weight.element_size(),
                        groups == 1};
  return Tiles(kConvolve, Planes(kConvolve, "sizes", read, window.rank, read_rows),
               Planes(kConvolve, "sizes", written, window.rank, written_rows), window, work, weight);
}

Tensor convolve(const Tensor& values, const Tensor& sizes, const Tensor& new_sizes, const Tensor& weight,
                const MaybeTensor& bias, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
                bool transposed, std::optional<SymInt> total_length) {
  check_plain(kConvolve, "values", values, 2);
  const auto total = checked_total(kConvolve, total_length);
  const Tiles tiles =
      transposed ? tiles_for(weight, new_sizes, total, sizes, values.size(0), stride, padding, dilation, groups)
                 : tiles_for(weight, sizes, values.size(0), new_sizes, total, stride, padding, dilation, groups);
  const int64_t in = weight.size(1) * groups, out = weight.size(0);
  const Tensor rows = checked_rows("values", values, weight, transposed ? out : in);
  if (bias) check_like(kConvolve, "bias", *bias, weight, {transposed ? in : out});
  const DenseConvolution dense(tiles, weight, groups);
  if (!transposed) {
    const Tensor result = tiles.results(out, rows.options());
    for (const Chunk& chunk : tiles.chunks()) {
      tiles.paste(chunk, dense.forward(tiles.cut(TileSide::kRead, chunk, rows, 0), bias), result);
    }
    return result;
  }
  const Tensor sums = tiles.sums(in, rows.options(), bias);
  for (const Chunk& chunk : tiles.chunks()) {
    tiles.add(chunk, dense.adjoint(chunk, tiles.cut(TileSide::kWritten, chunk, rows, 0)), sums);
  }
  return dense_as(sums, rows.scalar_type());
}

// The gradient of a weight like `weight`, whose values do not count.
Tensor weight_gradient(const Tensor& read, const Tensor& read_sizes, const Tensor& written, const Tensor& written_sizes,
                       const Tensor& weight, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                       int64_t groups) {
  check_plain(kConvolve, "values", read, 2);
  check_plain(kConvolve, "the gradient", written, 2);
  const Tiles tiles =
      tiles_for(weight, read_sizes, read.size(0), written_sizes, written.size(0), stride, padding, dilation, groups);
  const Tensor values = checked_rows("values", read, weight, weight.size(1) * groups);
  const Tensor grad = checked_rows("the gradient", written, weight, weight.size(0));
  const DenseConvolution dense(tiles, weight, groups);
  Tensor sum;
  for (const Chunk& chunk : tiles.chunks()) {
    const Tensor part = dense.weight_adjoint(tiles.cut(TileSide::kRead, chunk, values, 0),
                                             tiles.cut(TileSide::kWritten, chunk, grad, 0));
    sum = sum.defined() ? sum.add_(part) : part.to(at::toOpMathType(part.scalar_type()));
  }
  const Tensor result = allocate(kConvolve, weight.sym_sizes(), weight.options());
  return sum.defined() ? result.copy_(sum) : result.zero_();
}

// What a derivative keeps of a call.
struct Settings {
  std::vector<int64_t> stride, padding, dilation;
  int64_t groups;

  Tensor convolved(const Tensor& values, const Tensor& sizes, const Tensor& new_sizes, const Tensor& weight,
                   bool transposed, const SymInt& total) const {
    return Operator<convolve>::call(values, sizes, new_sizes, weight, std::nullopt, stride, padding, dilation, groups,
                                    transposed, total);
  }

  // With a stride of 1, the transpose is a convolution by the mirrored weight, whose tiles need no adding up.
  Tensor for_values(const Tensor& grad, const Tensor& new_sizes, const Tensor& sizes, const Tensor& weight,
                    const SymInt& total) const {
    std::vector<int64_t> dims, mirrored;
    for (size_t d = 0; d < stride.size(); ++d) {
      dims.push_back(d + 2);
      mirrored.push_back(dilation[d] * (weight.sym_size(d + 2).guard_int(__FILE__, __LINE__) - 1) - padding[d]);
      if (stride[d] != 1 || groups != 1 || mirrored[d] < 0 || mirrored[d] > INT32_MAX)
        return convolved(grad, new_sizes, sizes, weight, true, total);
    }
    return Settings{stride, mirrored, dilation, 1}.convolved(grad, new_sizes, sizes, weight.transpose(0, 1).flip(dims),
                                                             false, total);
  }

  Tensor for_weight(const Tensor& read, const Tensor& read_sizes, const Tensor& written, const Tensor& written_sizes,
                    const Tensor& weight) const {
    return Operator<weight_gradient>::call(read, read_sizes, written, written_sizes, weight, stride, padding, dilation,
                                           groups);
  }
};

Tensor convolve_with_history(const Tensor& values, const Tensor& sizes, const Tensor& new_sizes, const Tensor& weight,
                             const MaybeTensor& bias, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                             int64_t groups, bool transposed, std::optional<SymInt> total) {
  Tensor output = Operator<convolve>::below_autograd(values, sizes, new_sizes, weight, bias, stride, padding, dilation,
                                                     groups, transposed, total);
  const Tensors inputs{values, weight, bias.value_or(Tensor())};
  if (!needs_history(inputs)) return output;
  record("ConvolveBackward", inputs, output, {weight.requires_grad() ? values : Tensor(), sizes, new_sizes, weight},
         [call = Settings{stride.vec(), padding.vec(), dilation.vec(), groups}, transposed,
          count = values.sym_size(0)](const Backward& b) {
           const Tensor &values = b.saved[0], &sizes = b.saved[1], &new_sizes = b.saved[2], &weight = b.saved[3];
           Tensors grads(3);
           if (b.needs[0]) {
             grads[0] = transposed ? call.convolved(b.grad, new_sizes, sizes, weight, false, count)
                                   : call.for_values(b.grad, new_sizes, sizes, weight, count);
           }
           if (b.needs[1]) {
             grads[1] = transposed ? call.for_weight(b.grad, new_sizes, values, sizes, weight)
                                   : call.for_weight(values, sizes, b.grad, new_sizes, weight);
           }
           if (b.needs[2]) grads[2] = b.grad.sum(0);
           return grads;
         });
  return output;
}

Tensor weight_gradient_with_history(const Tensor& read, const Tensor& read_sizes, const Tensor& written,
                                    const Tensor& written_sizes, const Tensor& weight, IntArrayRef stride,
                                    IntArrayRef padding, IntArrayRef dilation, int64_t groups) {
  Tensor output = Operator<weight_gradient>::below_autograd(read, read_sizes, written, written_sizes, weight, stride,
                                                            padding, dilation, groups);
  if (!needs_history({read, written})) return output;
  record("ConvolveWeightBackward", {read, written}, output, {read, read_sizes, written, written_sizes},
         [call = Settings{stride.vec(), padding.vec(), dilation.vec(), groups}](const Backward& b) {
           const Tensor &read = b.saved[0], &sizes = b.saved[1], &written = b.saved[2], &new_sizes = b.saved[3];
           Tensors grads(2);
           if (b.needs[0]) grads[0] = call.convolved(written, new_sizes, sizes, b.grad, true, read.sym_size(0));
           if (b.needs[1]) grads[1] = call.convolved(read, sizes, new_sizes, b.grad, false, written.sym_size(0));
           return grads;
         });
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<convolve>::define(library,
                             "convolve(Tensor values, Tensor sizes, Tensor new_sizes, Tensor weight, Tensor? bias, "
                             "int[] stride, int[] padding, int[] dilation, int groups=1, bool transposed=False, "
                             "SymInt? total_length=None) -> Tensor",
                             convolve_with_history, {kMayWait});
  Operator<weight_gradient>::define(
      library,
      "_convolve_weight_gradient(Tensor values, Tensor sizes, Tensor grad, Tensor new_sizes, Tensor weight, "
      "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor",
      weight_gradient_with_history, {kMayWait});
}

}  // namespace ragged
