// Operators on lists of tensors: cat, nested_tensor and pad_sequence. The checks take symbolic sizes on the meta
// device, so that real, meta and compiled runs share them.
#include "ops/join.h"

#include <ATen/ops/zeros.h>
#include <c10/core/DefaultDtype.h>

#include "ops/copying.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// cat skips a tensor of shape (0,), whatever the others' shape.
bool is_placeholder(const Tensor& tensor) {
  if (tensor.dim() != 1) return false;
  const SymInt& size = tensor.sym_sizes()[0];
  return size.is_heap_allocated() ? TORCH_GUARD_OR_FALSE(size.sym_eq(0)) : size.as_int_unchecked() == 0;
}

void copy_joined(at::TensorList tensors, int64_t dim, const Tensor& output) {
  if (output.is_meta() || output.numel() == 0) return;
  Sources sources;
  Plan plan(std::in_place_type<JoinPlan>);
  sources.list(tensors, dim, output, std::get<JoinPlan>(plan).items);
  run_plan(plan, output, elements_from(output, dim + 1));
}

at::MemoryFormat common_format(at::TensorList tensors) {
  const auto format = tensors[0].suggest_memory_format();
  const auto differs = [&](const Tensor& tensor) { return tensor.suggest_memory_format() != format; };
  const bool mixed = format != at::MemoryFormat::Contiguous && std::any_of(tensors.begin(), tensors.end(), differs);
  return mixed ? at::MemoryFormat::Contiguous : format;
}

Tensor cat(at::TensorList tensors, int64_t dim) {
  const Joined joined = check_items("cat", tensors, dim, /*skip_placeholders=*/true);
  const auto format = common_format(tensors);
  Tensor output = allocate("cat", joined.shape, joined.options, format);
  if (format == at::MemoryFormat::Contiguous) {
    copy_joined(tensors, joined.dim, output);
  } else if (!output.is_meta()) {
    Tensors channels_last;
    for (const Tensor& tensor : tensors) channels_last.push_back(tensor.movedim(1, -1));
    dim = joined.dim == 1 ? output.dim() - 1 : greater(joined.dim - 1, 0);
    copy_joined(channels_last, dim, output.movedim(1, -1));
  }
  return output;
}

Tensor cat_with_history(at::TensorList tensors, int64_t dim) {
  Tensor output = Operator<cat>::below_autograd(tensors, dim);
  if (!needs_history(tensors)) return output;
  dim = output.dim() == 1 ? 0 : c10::maybe_wrap_dim(dim, output.dim());
  std::vector<size_t> placeholders;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].dim() != output.dim()) placeholders.push_back(i);
  }
  record("CatBackward", tensors, output, {}, [dim, placeholders, sizes = sizes_along(tensors, dim)](const Backward& b) {
    Tensors grads = b.grad.split_with_sizes_symint(sizes, dim);
    for (const size_t i : placeholders) grads[i] = at::zeros({0}, b.grad.options());
    return grads;
  });
  return output;
}

std::tuple<Tensor, Tensor> nested_tensor(at::TensorList tensors, std::optional<at::Device> device, bool pin_memory) {
  const Joined joined = tensors.empty() ? Joined{{0}, at::TensorOptions(c10::get_default_dtype()), 0}
                                        : check_items("nested_tensor", tensors, 0, /*skip_placeholders=*/false);
  const at::Device from = joined.options.device(), to = device.value_or(from);
  TORCH_CHECK(!pin_memory || (from.is_cpu() && to.is_cpu()), "nested_tensor: pin_memory is for the CPU, but the items ",
              "are on ", from, " and the result would be on ", to, ".");
  const bool staged = from.is_cpu() && to.is_cuda();
  const Tensor values = allocate("nested_tensor", joined.shape, joined.options.pinned_memory(pin_memory || staged));
  const int64_t count = tensors.size();
  const Tensor offsets = staging_table(count + 1, pin_memory ? at::Device(at::kCUDA) : to);
  int64_t* starts = offsets.mutable_data_ptr<int64_t>();
  starts[0] = 0;
  for (int64_t i = 0; i < count; ++i) starts[i + 1] = starts[i] + tensors[i].sizes()[0];
  copy_joined(tensors, 0, values);
  return {from == to ? values : values.to(to, /*non_blocking=*/staged), upload(offsets, to)};
}

std::tuple<Tensor, Tensor> nested_tensor_with_history(at::TensorList tensors, std::optional<at::Device> device,
                                                      bool pin_memory) {
  auto batch = Operator<nested_tensor>::below_autograd(tensors, device, pin_memory);
  if (!needs_history(tensors)) return batch;
  record("NestedTensorBackward", tensors, std::get<0>(batch), {},
         [from = tensors[0].device(), lengths = sizes_along(tensors, 0)](const Backward& b) {
           return b.grad.to(from).split_with_sizes_symint(lengths);
         });
  return batch;
}

Tensor pad_sequence(at::TensorList tensors, bool batch_first, const Scalar& padding_value, std::string_view side) {
  const char* op = "pad_sequence";
  const bool left = pads_left(op, "padding_side", side);
  const Joined joined = check_items(op, tensors, 0, /*skip_placeholders=*/false);
  const Fill fill(op, "padding_value", padding_value, joined.options.dtype().toScalarType());
  const int64_t count = tensors.size();
  SymInt longest = 0;
  for (const Tensor& tensor : tensors) longest = longest.max(tensor.sym_sizes()[0]);
  const Shape shape =
      batch_first ? shape_of({count, longest}, tensors[0], 1) : shape_of({longest, count}, tensors[0], 1);
  Tensor padded = allocate(op, shape, joined.options);
  if (padded.is_meta() || padded.numel() == 0) return padded;
  Sources sources;
  ToPaddedPlan<ListedItems> plan{{}, {longest.expect_int(), left, false}, count};
  sources.list(tensors, 0, padded, plan.items);
  run_plan(batch_first ? Plan(plan) : TransposedPlan<decltype(plan)>{{}, plan}, padded, elements_from(padded, 2), fill);
  return padded;
}

Tensor pad_sequence_with_history(at::TensorList tensors, bool batch_first, const Scalar& padding_value,
                                 std::string_view side) {
  Tensor padded = Operator<pad_sequence>::below_autograd(tensors, batch_first, padding_value, side);
  if (!needs_history(tensors)) return padded;
  record("PadSequenceBackward", tensors, padded, {},
         [batch_first, left = side == "left", lengths = sizes_along(tensors, 0)](const Backward& b) {
           Tensors grads = b.grad.unbind(batch_first ? 0 : 1);
           for (size_t i = 0; i < grads.size(); ++i) {
             grads[i] = grads[i].narrow_symint(0, left ? grads[i].sym_size(0) - lengths[i] : 0, lengths[i]);
           }
           return grads;
         });
  return padded;
}

}  // namespace

Joined check_items(const char* op, at::TensorList tensors, int64_t dim, bool skip_placeholders) {
  TORCH_CHECK_VALUE(!tensors.empty(), op, ": expected a non-empty list of Tensors.");
  at::ScalarType dtype = at::ScalarType::Undefined;
  std::optional<size_t> first;
  Shape shape{0};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (!is_plain(tensor)) check_plain(op, c10::str("item ", i).c_str(), tensor, 0);
    const auto sizes = tensor.sym_sizes();
    TORCH_CHECK(!sizes.empty(), op, ": zero-dimensional tensor (at position ", i, ") cannot be concatenated.");
    if (tensor.device() != tensors[0].device()) {
      check_same_device(op, "item 0", tensors[0], c10::str("item ", i).c_str(), tensor);
    }
    if (tensor.scalar_type() != dtype)
      dtype = i ? c10::promoteTypes(dtype, tensor.scalar_type()) : tensor.scalar_type();
    if (skip_placeholders && is_placeholder(tensor)) continue;
    if (!first) {
      first = i;
      dim = c10::maybe_wrap_dim(dim, tensor.dim());
      shape.assign(sizes.begin(), sizes.end());
      continue;
    }
    const auto clash = [&] {
      return c10::str(", but item ", *first, " has shape ", tensors[*first].sym_sizes(), " and item ", i, " has shape ",
                      sizes, ".");
    };
    TORCH_CHECK(sizes.size() == shape.size(), op, ": Tensors must have same number of dimensions", clash());
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      TORCH_CHECK(d == dim || expect_equal(sizes[d], shape[d]), op,
                  ": Sizes of tensors must match except in dimension ", dim, clash());
    }
    add_size(op, shape[dim], sizes[dim]);
  }
  return {std::move(shape), at::TensorOptions(dtype).device(tensors[0].device()), first ? dim : 0};
}

std::vector<SymInt> sizes_along(at::TensorList tensors, int64_t dim) {
  std::vector<SymInt> sizes;
  sizes.reserve(tensors.size());
  for (const Tensor& tensor : tensors) sizes.push_back(tensor.sym_sizes()[tensor.dim() == 1 ? 0 : dim]);
  return sizes;
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<cat>::define(library, "cat(Tensor[] tensors, int dim=0) -> Tensor", cat_with_history);
  Operator<nested_tensor>::define(library,
                                  "nested_tensor(Tensor[] tensors, *, Device? device=None, bool pin_memory=False) -> "
                                  "(Tensor values, Tensor offsets)",
                                  nested_tensor_with_history);
  Operator<pad_sequence>::define(library,
                                 "pad_sequence(Tensor[] tensors, bool batch_first=False, Scalar padding_value=0, "
                                 "str padding_side='right') -> Tensor",
                                 pad_sequence_with_history);
}

}  // namespace ragged
