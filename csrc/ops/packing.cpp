#include "ops/packing.h"

#include <algorithm>
#include <numeric>

#include "core/kernels.h"
#include "core/memory.h"

namespace ragged {
namespace {

[[noreturn]] void explain_bad_permutation(const char* op, const char* name, const IndexVector& indices) {
  std::vector<bool> seen(indices.size());
  int64_t i = 0;
  while (i + 1 < indices.size() && within(indices[i], indices.size()) && !seen[indices[i]]) seen[indices[i++]] = true;
  TORCH_CHECK(false, op, ": ", name, " must be a permutation of 0 to ", indices.size() - 1, ", but ", name, "[", i,
              "] = ", indices[i], within(indices[i], indices.size()) ? " is a repeat." : ".");
}

Tensor as_int64(const char* op, const char* name, const Tensor& tensor) {
  check_plain(op, name, tensor, 0);
  TORCH_CHECK(tensor.dim() == 1, op, ": ", name, " must be 1-D, but has shape ", tensor.sizes(), ".");
  TORCH_CHECK(at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), op, ": ", name,
              " must hold integers, but is ", tensor.scalar_type(), ".");
  return (tensor.scalar_type() == at::kLong ? tensor : tensor.to(at::kLong)).contiguous();
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : tensor.cpu();
}

}  // namespace

Tensor checked_inverse(const char* op, const char* name, const Tensor& permutation) {
  const IndexVector indices(op, name, permutation);
  Tensor inverse = allocate(op, {indices.size()}, permutation.options().dtype(at::kLong));
  if (indices.size() > 0 && !On(inverse.device())->copy.invert(indices, indices.size(), inverse.data_ptr<int64_t>())) {
    explain_bad_permutation(op, name, indices);
  }
  return inverse;
}

Packing Packing::of_lengths(const char* op, const Tensor& given, int64_t limit, bool enforce_sorted,
                            at::Device device) {
  const Tensor tensor = on_host(as_int64(op, "lengths", given));
  const int64_t* lengths = tensor.const_data_ptr<int64_t>();
  const int64_t count = tensor.numel();
  Packing packing;
  int64_t longest = 0;
  for (int64_t i = 0; i < count; ++i) {
    TORCH_CHECK(lengths[i] > 0, op, ": each length must be greater than 0, but item ", i, " has length ", lengths[i],
                ". An RNN cannot take an empty item.");
    TORCH_CHECK(lengths[i] <= limit, op, ": item ", i, " has length ", lengths[i], ", but the input has ", limit,
                " steps.");
    packing.in_order_ &= i == 0 || lengths[i] <= lengths[i - 1];
    TORCH_CHECK(packing.in_order_ || !enforce_sorted, op, ": lengths must be sorted in decreasing order when ",
                "enforce_sorted is True, but lengths[", i - 1, "] = ", lengths[i - 1], " and lengths[", i,
                "] = ", lengths[i], ". Pass enforce_sorted=False.");
    longest = greater(longest, lengths[i]);
  }

  // A counting sort: the items of length n take the ranks from batch_sizes[n] on.
  packing.batch_sizes = staging_table(longest, at::kCPU);
  int64_t* sizes = packing.batch_sizes.mutable_data_ptr<int64_t>();
  std::fill_n(sizes, longest, 0);
  for (int64_t i = 0; i < count; ++i) ++sizes[lengths[i] - 1];
  for (int64_t step = longest - 1; step > 0; --step) sizes[step - 1] += sizes[step];
  std::vector<int64_t> next_rank(sizes + 1, sizes + longest);
  next_rank.push_back(0);
  const Tensor sorted = staging_table(count, device), unsorted = staging_table(count, device);
  int64_t *order = sorted.mutable_data_ptr<int64_t>(), *ranks = unsorted.mutable_data_ptr<int64_t>();
  for (int64_t i = 0; i < count; ++i) {
    ranks[i] = next_rank[lengths[i] - 1]++;
    order[ranks[i]] = i;
  }
  packing.sorted_indices = upload(sorted, device);
  packing.unsorted_indices = upload(unsorted, device);
  packing.find_steps(device);
  return packing;
}

Packing Packing::of_sequence(const char* op, const Tensor& batch_sizes, const std::optional<Tensor>& unsorted_indices,
                             int64_t rows, at::Device device) {
  TORCH_CHECK(batch_sizes.is_cpu(), op, ": batch_sizes must be on the CPU, but is on ", batch_sizes.device(), ".");
  Packing packing;
  packing.batch_sizes = as_int64(op, "batch_sizes", batch_sizes);
  const int64_t* sizes = packing.batch_sizes.const_data_ptr<int64_t>();
  TORCH_CHECK(batch_sizes.numel() > 0, op, ": batch_sizes is empty.");
  int64_t left = rows;
  for (int64_t step = 0; step < batch_sizes.numel(); ++step) {
    TORCH_CHECK(sizes[step] > 0, op, ": batch_sizes must be positive, but batch_sizes[", step, "] = ", sizes[step],
                ".");
    TORCH_CHECK(step == 0 || sizes[step] <= sizes[step - 1], op, ": batch_sizes must not grow, but batch_sizes[",
                step - 1, "] = ", sizes[step - 1], " and batch_sizes[", step, "] = ", sizes[step], ".");
    TORCH_CHECK(sizes[step] <= left, op, ": batch_sizes must add up to the ", rows,
                " rows of data, but passes that at ", "batch_sizes[", step, "] = ", sizes[step], ".");
    left -= sizes[step];
  }
  TORCH_CHECK(left == 0, op, ": batch_sizes must add up to the ", rows, " rows of data, but adds up to ", rows - left,
              ".");
  if (unsorted_indices) {
    packing.unsorted_indices = as_int64(op, "unsorted_indices", *unsorted_indices);
    TORCH_CHECK(unsorted_indices->numel() == sizes[0], op, ": unsorted_indices has ", unsorted_indices->numel(),
                " entries, but batch_sizes[0] = ", sizes[0], ".");
    TORCH_CHECK(unsorted_indices->device() == device, op,
                ": Expected all tensors to be on the same device, but data is on ", device,
                " and unsorted_indices is on ", unsorted_indices->device(), ".");
    packing.sorted_indices = checked_inverse(op, "unsorted_indices", packing.unsorted_indices);
    packing.in_order_ = false;
  }
  packing.find_steps(device);
  return packing;
}

void Packing::find_steps(at::Device device) {
  const int64_t count = batch_sizes.numel();
  const int64_t* sizes = batch_sizes.const_data_ptr<int64_t>();
  const Tensor staged = staging_table(count + 1, device);
  int64_t* starts = staged.mutable_data_ptr<int64_t>();
  starts[0] = 0;
  std::partial_sum(sizes, sizes + count, starts + 1);
  step_starts_ = upload(staged, device);
  steps = {{step_starts_.const_data_ptr()}, count, starts[count]};
}

Tensor Packing::lengths() const {
  const int64_t* sizes = batch_sizes.const_data_ptr<int64_t>();
  const Tensor host_order = in_order_ ? Tensor() : on_host(sorted_indices);
  const int64_t* order = in_order_ ? nullptr : host_order.const_data_ptr<int64_t>();
  Tensor result = staging_table(items(), at::kCPU);
  int64_t* lengths = result.mutable_data_ptr<int64_t>();
  for (int64_t rank = 0, length = steps.items; rank < sizes[0]; ++rank) {
    while (sizes[length - 1] <= rank) --length;
    lengths[order ? order[rank] : rank] = length;
  }
  return result;
}

Tensor Packing::offsets() const {
  const Tensor each = lengths(), staged = staging_table(items() + 1, step_starts_.device());
  int64_t* starts = staged.mutable_data_ptr<int64_t>();
  starts[0] = 0;
  std::partial_sum(each.const_data_ptr<int64_t>(), each.const_data_ptr<int64_t>() + items(), starts + 1);
  return upload(staged, step_starts_.device());
}

}  // namespace ragged
