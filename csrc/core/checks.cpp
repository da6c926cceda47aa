#include "core/checks.h"

#include <c10/util/safe_numerics.h>

#include "core/host_copy.h"
#include "core/kernels.h"

namespace ragged {
namespace {

int64_t checked_row_count(const char* op, const Tensor& values, const Tensor& offsets) {
  check_plain(op, "values", values, 1);
  check_same_device(op, "values", values, "offsets", offsets);
  return values.size(0);
}

}  // namespace

int64_t checked_product(const char* op, at::IntArrayRef sizes) {
  uint64_t product = 0;
  const bool overflow = c10::safe_multiplies_u64(sizes, &product);
  TORCH_CHECK(!overflow && product <= INT64_MAX, op, ": the number of elements in shape ", sizes, " overflows int64.");
  return static_cast<int64_t>(product);
}

SymInt checked_sum(const char* op, const SymInt& a, const SymInt& b) {
  const auto x = a.maybe_as_int(), y = b.maybe_as_int();
  if (!x || !y) return a + b;
  TORCH_CHECK(*y >= 0 ? *x <= INT64_MAX - *y : *x >= INT64_MIN - *y, op, ": the size ", *x, " + ", *y,
              " overflows int64.");
  return *x + *y;
}

void check_plain(const char* op, const char* name, const Tensor& tensor, int64_t min_dims) {
  TORCH_CHECK(is_plain(tensor), op, ": ", name, " must be a dense tensor, but got ",
              tensor.defined() && tensor.is_nested() ? "a nested tensor" : tensor.toString(), ".");
  TORCH_CHECK(tensor.dim() >= min_dims, op, ": ", name, " must have at least ", min_dims, " dims, but has shape ",
              tensor.sym_sizes(), ".");
}

void check_same_device(const char* op, const char* a_name, const Tensor& a, const char* b_name, const Tensor& b) {
  TORCH_CHECK(a.device() == b.device(), op, ": Expected all tensors to be on the same device, but ", a_name, " is on ",
              a.device(), " and ", b_name, " is on ", b.device(), ".");
}

void check_index_dtype(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt, op, ": ", name,
              " must be int64 or int32, but is ", tensor.scalar_type(), ".");
}

int64_t checked_size(const char* op, const char* name, const SymInt& size) {
  const int64_t value = size.expect_int();
  TORCH_CHECK(value >= 0, op, ": ", name, " must not be negative, but is ", value, ".");
  return value;
}

void check_like(const char* op, const char* name, const Tensor& tensor, const Tensor& like, c10::SymIntArrayRef shape) {
  check_plain(op, name, tensor, 0);
  check_same_device(op, "values", like, name, tensor);
  TORCH_CHECK(tensor.sym_sizes() == shape && tensor.dtype() == like.dtype(), op, ": ", name, " must be ",
              like.scalar_type(), " of shape ", shape, ", but is ", tensor.scalar_type(), " of shape ",
              tensor.sym_sizes(), ".");
}

std::optional<int64_t> checked_total(const char* op, const std::optional<SymInt>& total_length) {
  return total_length ? std::optional(checked_size(op, "total_length", *total_length)) : std::nullopt;
}

void check_host_offsets(const char* op, const char* name, const Offsets& offsets) {
  const Indices starts = offsets.starts;
  TORCH_CHECK(starts[0] == 0, op, ": ", name, " must start at 0, but ", name, "[0] = ", starts[0], ".");
  // First without a branch, which is several times faster. The sign is set by a negative offset or by a decrease.
  int64_t signs = 0;
  for (int64_t i = 0; i < offsets.items; ++i)
    signs |= starts[i + 1] | static_cast<int64_t>(static_cast<uint64_t>(starts[i + 1]) - starts[i]);
  for (int64_t i = 0; signs < 0 && i < offsets.items; ++i) {
    TORCH_CHECK(starts[i] <= starts[i + 1], op, ": ", name, " must not decrease, but ", name, "[", i, "] = ", starts[i],
                " and ", name, "[", i + 1, "] = ", starts[i + 1], ".");
  }
  TORCH_CHECK(starts[offsets.items] == offsets.total, op, ": ", name, " must end at the number of rows, ",
              offsets.total, ", but ", name, "[", offsets.items, "] = ", starts[offsets.items], ".");
}

IndexVector::IndexVector(const char* op, const char* name, const Tensor& source) {
  check_plain(op, name, source, 0);
  TORCH_CHECK(source.dim() == 1, op, ": ", name, " must be 1-D, but has shape ", source.sizes(), ".");
  check_index_dtype(op, name, source);
  tensor = source.contiguous();
  data = tensor.const_data_ptr();
  narrow = tensor.scalar_type() == at::kInt;
}

CheckedOffsets::CheckedOffsets(const char* op, const Tensor& offsets, std::optional<int64_t> rows, const char* name) {
  const IndexVector vector(op, name, offsets);
  TORCH_CHECK(vector.size() > 0, op, ": ", name, " must hold at least its leading 0, but is empty.");
  tensor = vector.tensor;
  starts = vector;
  items = vector.size() - 1;
  if (!rows && !checks_on_host(tensor.device())) {
    const Tensor on_host = read_on_host(op, tensor);
    total = on_host[items].item<int64_t>();
    check_host_offsets(op, name, {{on_host.const_data_ptr(), starts.narrow}, items, total});
    return;
  }
  total = rows ? *rows : starts[items];
  TORCH_CHECK(items > 0 || total == 0, op, ": ", name, " describes no items, but there are ", total, " rows.");
  if (checks_on_host(tensor.device())) check_host_offsets(op, name, *this);
}

CheckedOffsets::CheckedOffsets(const char* op, const Tensor& values, const Tensor& offsets)
    : CheckedOffsets(op, offsets, checked_row_count(op, values, offsets)) {}

void CheckedOffsets::check_on_device(Limits limits, int32_t* narrowed) const {
  if (!checks_on_host(tensor.device())) On(tensor.device())->items.check(*this, limits, narrowed);
}

int64_t CheckedOffsets::longest(const char* op) const {
  const Tensor on_host = read_on_host(op, tensor);
  const Offsets offsets{{on_host.const_data_ptr(), starts.narrow}, items, total};
  if (!checks_on_host(tensor.device())) check_host_offsets(op, "offsets", offsets);
  int64_t longest = 0;
  for (int64_t item = 0; item < items; ++item) longest = greater(longest, offsets.length(item));
  return longest;
}

void CheckedOffsets::check_lengths(const char* op, int64_t limit, const char* limit_name, const char* advice) const {
  if (!checks_on_host(tensor.device())) return;
  for (int64_t item = 0; item < items; ++item) {
    const int64_t rows = starts[item + 1] - starts[item];
    TORCH_CHECK(rows <= limit, op, ": item ", item, " has ", rows, " rows, but ", limit_name, " is ", limit, ".",
                advice);
  }
}

}  // namespace ragged
