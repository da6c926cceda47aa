#include "ops/copying.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/core/Formatting.h>

namespace ragged {

std::optional<int64_t> flat_stride(const Tensor& tensor, int64_t from, int64_t to) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t stride = 1, elements = 1;
  for (int64_t d = to - 1; d >= from && tensor.numel() > 0; --d) {
    if (sizes[d] == 1) continue;
    if (elements == 1) stride = strides[d];
    if (strides[d] != stride * elements) return std::nullopt;
    elements *= sizes[d];
  }
  return stride;
}

Rows Sources::rows(const Tensor& tensor, int64_t dim) {
  const int64_t bytes = tensor.itemsize(), count = tensor.sizes()[dim];
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  if (dim == 0 && tensor.is_contiguous()) return {data, count, tensor.strides()[0] * bytes, bytes, 0};
  const auto line_stride = flat_stride(tensor, 0, dim), element_stride = flat_stride(tensor, dim + 1, tensor.dim());
  if (!line_stride || !element_stride) {
    return rows(kept_.emplace_back(allocate("copy", tensor.sym_sizes(), tensor.options()).copy_(tensor)), dim);
  }
  return {data, count, tensor.strides()[dim] * bytes, *element_stride * bytes, *line_stride * bytes};
}

void Sources::list(at::TensorList tensors, int64_t dim, const Tensor& like, ListedItems& items) {
  constexpr int64_t kWordsPerItem = sizeof(Rows) / sizeof(int64_t);
  const int64_t count = tensors.size();
  Rows* table = items.few;
  int64_t* starts = items.few_starts;
  Tensor staged;
  if (count > ListedItems::kFew) {
    staged = staging_table(count * kWordsPerItem + count + 1, like.device());
    table = static_cast<Rows*>(staged.mutable_data_ptr());
    starts = staged.mutable_data_ptr<int64_t>() + count * kWordsPerItem;
  }
  starts[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.numel() == 0) {
      table[i] = {};
    } else {
      table[i] = rows(tensor.dtype() == like.dtype() ? tensor : kept_.emplace_back(tensor.to(like.dtype())), dim);
    }
    starts[i + 1] = starts[i] + table[i].count;
  }
  items.items = count;
  items.total = starts[count];
  items.many = nullptr;
  items.many_starts = nullptr;
  if (staged.defined()) {
    const Tensor& sent = kept_.emplace_back(upload(staged, like.device()));
    items.many = static_cast<const Rows*>(sent.const_data_ptr());
    items.many_starts = sent.const_data_ptr<int64_t>() + count * kWordsPerItem;
  }
}

Fill::Fill(const char* op, const char* name, const Scalar& value, at::ScalarType dtype) {
  if (value.isSymbolic() || (value.isIntegral(true) && !value.toBool())) return;
  try {
    AT_DISPATCH_V2(dtype, "fill", AT_WRAP([&] {
                     const auto element = value.to<scalar_t>();
                     for (size_t at = 0; at < sizeof(bytes); at += sizeof(element)) {
                       std::memcpy(bytes + at, &element, sizeof(element));
                     }
                   }),
                   AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_FLOAT8_TYPES),
                   AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool, at::kHalf, at::kBFloat16, at::kComplexHalf);
  } catch (const std::exception&) {
    TORCH_CHECK(false, op, ": ", name, " = ", value, " cannot be converted to type ", dtype, " without overflow.");
  }
}

void run_plan(const Plan& plan, const Tensor& output, int64_t row_elements, const Fill& fill) {
  // A GPU checks a plan as it runs it, so it runs even one with nothing to copy.
  if (output.numel() == 0 && checks_on_host(output.device())) return;
  Output target{static_cast<char*>(output.mutable_data_ptr()),
                output.numel() / greater(row_elements, 1),
                row_elements,
                static_cast<int64_t>(output.itemsize()),
                {}};
  std::memcpy(target.fill, fill.bytes, sizeof(target.fill));
  On(output.device())->copy.copy(plan, target);
}

int64_t elements_from(const Tensor& tensor, int64_t from) {
  return checked_product("torch_ragged", tensor.sizes().slice(from));
}

bool pads_left(const char* op, const char* name, std::string_view side) {
  TORCH_CHECK(side == "left" || side == "right", op, ": ", name, " must be 'left' or 'right', but is '", side, "'.");
  return side == "left";
}

}  // namespace ragged
