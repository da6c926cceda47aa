// Lengths, offsets, and what is spread over the rows of each item.
#include "ops/items.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cumsum.h>

#include "ops/copying.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// On the CPU, raises for the first item with fewer than `minimum` rows.
void require_rows(const char* op, const CheckedOffsets& rows, int64_t minimum, const char* advice) {
  if (minimum <= 0 || !checks_on_host(rows.tensor.device())) return;
  for (int64_t item = 0; item < rows.items; ++item) {
    TORCH_CHECK_INDEX(rows.length(item) >= minimum, op, ": item ", item, " has ", rows.length(item),
                      " rows, but needs at least ", minimum, ".", advice);
  }
}

Tensor lengths(const Tensor& offsets, SymInt total, SymInt minimum, std::string_view name) {
  const std::string op(name);
  const CheckedOffsets rows(op.c_str(), offsets, checked_size(op.c_str(), "total", total));
  rows.check_on_device({minimum.expect_int()});
  require_rows(op.c_str(), rows, minimum.expect_int(), "");
  if (!checks_on_host(offsets.device())) return rows.tensor.to(at::kLong).diff();
  Tensor result = staging_table(rows.items, at::kCPU);
  int64_t* out = result.mutable_data_ptr<int64_t>();
  const Offsets local = rows;
  for (int64_t item = 0; item < local.items; ++item) out[item] = local.starts[item + 1] - local.starts[item];
  return result;
}

Tensor offsets(const Tensor& lengths) {
  const char* op = "offsets";
  const IndexVector each(op, "lengths", lengths);
  const int64_t count = each.size();
  Tensor result = allocate(op, {count + 1}, lengths.options().dtype(at::kLong));
  if (!checks_on_host(lengths.device())) {
    at::_assert_async(lengths.ge(0).all(), "device-side assert: lengths must not be negative");
    Tensor ends = result.zero_().slice(0, 1);
    at::cumsum_out(ends, lengths, 0, at::kLong);
    return result;
  }
  int64_t* out = result.mutable_data_ptr<int64_t>();
  int64_t total = out[0] = 0;
  for (int64_t item = 0; item < count; ++item) {
    TORCH_CHECK(each[item] >= 0, "lengths must not be negative, but lengths[", item, "] = ", each[item], ".");
    TORCH_CHECK(each[item] <= INT64_MAX - total, "the sum of the lengths overflows int64 at item ", item, ".");
    out[item + 1] = total += each[item];
  }
  return result;
}

Tensor spread(const Tensor& rows, const Tensor& offsets, std::optional<SymInt> total_length) {
  const char* op = "spread";
  check_plain(op, "rows", rows, 1);
  check_same_device(op, "rows", rows, "offsets", offsets);
  const CheckedOffsets items(op, offsets, checked_total(op, total_length));
  TORCH_CHECK(items.items == rows.size(0), op, ": offsets describes ", items.items, " items, but rows has shape ",
              rows.sizes(), ".");
  Tensor values = allocate(op, shape_of({items.total}, rows, 1), rows.options());
  Sources sources;
  run_plan(SpreadPlan{sources.rows(rows), items}, values, elements_from(rows, 1));
  return values;
}

Tensor spread_with_history(const Tensor& rows, const Tensor& offsets, std::optional<SymInt> total_length) {
  Tensor values = Operator<spread>::below_autograd(rows, offsets, total_length);
  if (!needs_history(rows)) return values;
  record("SpreadBackward", rows, values, offsets,
         [](const Backward& b) { return Tensors{call::reduce("sum", b.grad, b.saved[0])}; });
  return values;
}

Tensor positions(const Tensor& offsets, std::optional<SymInt> total_length) {
  const char* op = "positions";
  const CheckedOffsets items(op, offsets, checked_total(op, total_length));
  const int64_t longest = checks_on_host(offsets.device()) ? items.longest(op) : items.total;
  Tensor result = allocate(op, {items.total}, offsets.options().dtype(at::kLong));
  const Tensor counting = at::arange(longest, result.options());
  Sources sources;
  run_plan(FromPaddedPlan{sources.rows(counting), items, {longest, false, false}}, result, 1);
  return result;
}

Tensor item_ids(const Tensor& offsets, std::optional<SymInt> total_length) {
  check_plain("item_ids", "offsets", offsets, 1);
  return call::spread(at::arange((offsets.sym_size(0) - 1).max(0), offsets.options().dtype(at::kLong)), offsets,
                      total_length);
}

}  // namespace

Tensor dense_as(const Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype && tensor.is_contiguous()) return tensor;
  if (tensor.scalar_type() == at::kBool && dtype == at::kByte) return tensor.contiguous().view(dtype);
  return allocate("copy", tensor.sym_sizes(), tensor.options().dtype(dtype)).copy_(tensor);
}

CheckedBatch::CheckedBatch(const char* name, const Tensor& source, const Tensor& starts, at::ScalarType type,
                           int64_t shortest, const char* advice)
    : op(name), rows(name, source, starts), tensor(dense_as(source, type)) {
  static_cast<Batch&>(*this) = {rows, elements_from(tensor, 1), type, tensor.const_data_ptr(), {shortest}};
  require_rows(op, rows, shortest, advice);
  if (tensor.numel() == 0) rows.check_on_device(limits);
}

Tensor CheckedBatch::allocate(std::initializer_list<SymInt> leading, at::ScalarType type) const {
  return ragged::allocate(op, shape_of(leading, tensor, 1), tensor.options().dtype(type));
}

Tensor single_item(int64_t rows, at::Device device) {
  const Tensor staged = staging_table(2, device);
  staged.mutable_data_ptr<int64_t>()[0] = 0;
  staged.mutable_data_ptr<int64_t>()[1] = rows;
  return upload(staged, device);
}

Tensor per_row(const Tensor& vector, const Tensor& like) {
  Tensor result = vector;
  while (result.dim() < like.dim()) result = result.unsqueeze(-1);
  return result;
}

Tensor call::lengths(const char* op, const Tensor& offsets, const SymInt& total, const SymInt& minimum) {
  return Operator<ragged::lengths>::call(offsets, total, minimum, op);
}

Tensor call::offsets(const Tensor& lengths) {
  return Operator<ragged::offsets>::call(lengths);
}

Tensor call::even_offsets(const SymInt& items, const SymInt& length, const Tensor& like) {
  const Tensor counting = at::arange(items + 1, like.options().dtype(at::kLong));
  return length.maybe_as_int() == 1 ? counting : counting * length;
}

Tensor call::spread(const Tensor& rows, const Tensor& offsets, std::optional<SymInt> total) {
  return Operator<ragged::spread>::call(rows, offsets, std::move(total));
}

Tensor call::positions(const Tensor& offsets, std::optional<SymInt> total) {
  return Operator<ragged::positions>::call(offsets, std::move(total));
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<lengths>::define(library, "_lengths(Tensor offsets, SymInt total, SymInt minimum, str op) -> Tensor");
  Operator<offsets>::define(library, "_offsets(Tensor lengths) -> Tensor");
  Operator<spread>::define(library, "spread(Tensor rows, Tensor offsets, SymInt? total_length=None) -> Tensor",
                           spread_with_history, {kMayWait});
  Operator<positions>::define(library, "positions(Tensor offsets, SymInt? total_length=None) -> Tensor", nullptr,
                              {kMayWait});
  define_composite(library, "item_ids(Tensor offsets, SymInt? total_length=None) -> Tensor", item_ids);
}

}  // namespace ragged
