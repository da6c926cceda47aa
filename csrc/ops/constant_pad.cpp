// constant_pad_nd, which is its own derivative. The kernel takes symbolic sizes on the meta device.
#include <ATen/ops/empty_like.h>

#include <numeric>

#include "ops/copying.h"
#include "ops/operator.h"

namespace ragged {
namespace {

constexpr const char* kConstantPad = "constant_pad_nd";

// The pads of `dim`. They are listed from the last dim back.
std::pair<SymInt, SymInt> pads_of(const Tensor& self, c10::SymIntArrayRef pad, int64_t dim) {
  const size_t at = 2 * (self.dim() - 1 - dim);
  return at < pad.size() ? std::pair(pad[at], pad[at + 1]) : std::pair<SymInt, SymInt>(0, 0);
}

// With the strides that torch gives: a pure crop keeps the order of the dims, and else only channels-last is kept.
Tensor allocate_output(const Tensor& self, c10::SymIntArrayRef pad) {
  check_plain(kConstantPad, "self", self, 0);
  TORCH_CHECK(pad.size() % 2 == 0, kConstantPad, ": Length of pad must be even, but pad is ", pad, ".");
  const int64_t first_padded = self.dim() - static_cast<int64_t>(pad.size() / 2);
  TORCH_CHECK(first_padded >= 0, kConstantPad,
              ": Length of pad should be no more than twice the number of dimensions, but pad ", "is ", pad,
              " and the shape is ", self.sym_sizes(), ".");
  Shape shape = shape_of({}, self, 0);
  for (int64_t d = first_padded; d < self.dim(); ++d) {
    const auto [left, right] = pads_of(self, pad, d);
    const SymInt kept = checked_sum(kConstantPad, checked_sum(kConstantPad, shape[d], left.min(0)), right.min(0));
    TORCH_SYM_CHECK(kept.sym_ge(0), kConstantPad, ": the pads (", left, ", ", right, ") crop dim ", d, " of size ",
                    shape[d], " to a negative size.");
    shape[d] = checked_sum(kConstantPad, checked_sum(kConstantPad, shape[d], left), right);
  }
  const auto crops = [](const SymInt& amount) { return TORCH_GUARD_OR_FALSE(amount.sym_le(0)); };
  if (self.is_contiguous_or_false() && self.dim() < 4) return allocate(kConstantPad, shape, self.options());
  if (!std::all_of(pad.begin(), pad.end(), crops)) {
    return allocate(kConstantPad, shape, self.options(), self.suggest_memory_format());
  }
  Tensor cropped = self;
  for (int64_t d = first_padded; d < self.dim(); ++d) {
    cropped = cropped.narrow_symint(d, -pads_of(self, pad, d).first, shape[d]);
  }
  return with_huge_pages(at::empty_like(cropped));
}

bool is_whole(const Border& border) {
  return border.kept == border.size;
}

void copy_padded(const Tensor& self, c10::SymIntArrayRef pad, const Fill& fill, const Tensor& output) {
  c10::SmallVector<int64_t, 6> order(self.dim());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return output.stride(a) < output.stride(b); });

  // The dims in the output's memory order, innermost first. Dims that act as one are merged.
  const int64_t bytes = self.itemsize();
  const char* data = static_cast<const char*>(self.const_data_ptr());
  c10::SmallVector<Border, 8> dims{{1, 0, 1, bytes}};
  for (const int64_t d : order) {
    const auto [left, right] = pads_of(self, pad, d);
    const int64_t before = left.expect_int();
    const Border dim{output.size(d), greater(before, 0),
                     self.size(d) + lesser(before, 0) + lesser(right.expect_int(), 0), self.stride(d) * bytes};
    if (dim.kept == 0)
      return run_plan(BorderPlan{{}, nullptr, 0, {output.numel(), 0, 0, 0}, {1, 0, 0, 0}, 0, {}}, output, 1, fill);
    data -= lesser(before, 0) * dim.stride;
    Border& inner = dims.back();
    if (dim.size == 1) continue;
    if (is_whole(dim) && is_whole(inner) && (inner.size == 1 || dim.stride == inner.size * inner.stride)) {
      inner = {inner.size * dim.size, 0, inner.size * dim.size, inner.size == 1 ? dim.stride : inner.stride};
    } else {
      dims.push_back(dim);
    }
  }
  dims.resize(std::max<size_t>(dims.size(), 3), {1, 0, 1, 0});
  const int64_t outer_dims = dims.size() - 3;
  TORCH_CHECK(outer_dims <= kMaxDims, kConstantPad, ": at most ", kMaxDims, " dims are supported, but got ", self.dim(),
              ".");
  BorderPlan plan{{}, data, dims[0].stride, dims[1], dims[2], outer_dims, {}};
  std::copy(dims.begin() + 3, dims.end(), plan.outer);
  run_plan(plan, output, dims[0].size, fill);
}

Tensor constant_pad_nd(const Tensor& self, c10::SymIntArrayRef pad, const Scalar& value) {
  const Fill fill(kConstantPad, "value", value, self.scalar_type());
  Tensor output = allocate_output(self, pad);
  if (!output.is_meta() && output.numel() > 0) copy_padded(self, pad, fill, output);
  return output;
}

Tensor constant_pad_nd_with_history(const Tensor& self, c10::SymIntArrayRef pad, const Scalar& value) {
  Tensor output = Operator<constant_pad_nd>::below_autograd(self, pad, value);
  if (!needs_history(self)) return output;
  Shape opposite;
  for (const SymInt& amount : pad) opposite.push_back(-amount);
  record("ConstantPadNdBackward", self, output, {},
         [opposite](const Backward& b) { return Tensors{Operator<constant_pad_nd>::call(b.grad, opposite, 0)}; });
  return output;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<constant_pad_nd>::define(library, "constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
                                    constant_pad_nd_with_history);
}

}  // namespace ragged
