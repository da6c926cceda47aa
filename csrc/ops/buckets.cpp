#include "ops/buckets.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/bmm.h>
#include <c10/util/llvmMathExtras.h>

#include <map>

#include "core/host_copy.h"

namespace ragged {
namespace {

constexpr const char* kBuckets = "buckets";
constexpr int64_t kAlignment = 8;  // tensor cores want sizes that it divides

// A power of two and the bit below it.
int64_t class_of(int64_t size) {
  const int power = size < 2 ? 0 : c10::llvm::Log2_64(size);
  return size < 2 ? size : 2 * power + (size >> (power - 1) & 1);
}

Extents largest(const Extents& a, const Extents& b) {
  return {greater(a[0], b[0]), greater(a[1], b[1]), greater(a[2], b[2])};
}

// Also gives the bucket of each item. `cost` takes a bucket, and `spare` is the cost of one more.
template <class Cost>
std::vector<Bucket> choose_buckets(const std::vector<Extents>& items, const Cost& cost, double spare,
                                   std::vector<Bucket*>& chosen) {
  std::map<int64_t, Bucket, std::greater<>> classes;
  for (const Extents& sizes : items) {
    Bucket& own = classes[(class_of(sizes[0]) << 16) + (class_of(sizes[1]) << 8) + class_of(sizes[2])];
    own.count += 1, own.sizes = largest(own.sizes, sizes);
    chosen.push_back(&own);
  }
  std::vector<Bucket> buckets;
  double apart = 0;  // the cost of the last bucket's classes, each by itself
  for (auto& [key, own] : classes) {
    for (int64_t& size : own.sizes) size = size < 4 * kAlignment ? size : divide_up(size, kAlignment) * kAlignment;
    const Bucket last = buckets.empty() ? Bucket{} : buckets.back();
    const Bucket merged{last.first, last.count + own.count, largest(last.sizes, own.sizes)};
    if (!buckets.empty() && cost(merged) <= apart + cost(own) + spare) {
      buckets.back() = merged, apart += cost(own);
    } else {
      buckets.push_back({last.first + last.count, own.count, own.sizes}), apart = cost(own);
    }
    own.first = buckets.size() - 1;  // from here on, the number of its bucket
  }
  for (Bucket*& bucket : chosen) bucket = &buckets[bucket->first];
  return buckets;
}

// cuBLAS has no integers. Products of 16-bit digits are exact in double, and so are sums of 2^20 of them.
Tensor integer_product(const Tensor& a, const Tensor& b) {
  constexpr int64_t kDigitBits = 16, kTerms = 1 << 20;
  const int64_t digits = divide_up(a.itemsize(), 2);
  const auto digit = [](const Tensor& x, int64_t number) {
    return x.to(at::kLong).bitwise_right_shift(kDigitBits * number).bitwise_and_(0xffff).to(at::kDouble);
  };
  Tensor sum = a.new_zeros({a.size(0), a.size(1), b.size(2)}, at::kLong);
  for (int64_t first = 0; first < a.size(2); first += kTerms) {
    const Tensor left = a.slice(2, first, first + kTerms), right = b.slice(1, first, first + kTerms);
    for (int64_t i = 0; i < digits; ++i) {
      for (int64_t j = 0; i + j < digits; ++j)
        sum += at::bmm(digit(left, i), digit(right, j)).to(at::kLong).bitwise_left_shift_(kDigitBits * (i + j));
    }
  }
  return sum;
}

}  // namespace

Buckets::Buckets(const std::vector<Extents>& items, std::vector<Operand> operands, int64_t cell_bytes,
                 at::Device device)
    : count_(items.size()), operands_(std::move(operands)) {
  const double call_bytes = device.is_cuda() ? 32 << 20 : 32 << 10;  // what moves in the time that a call takes
  std::vector<Bucket*> chosen;
  const auto cost = [&](const Bucket& bucket) {
    double bytes = 1.0 * cell_bytes * bucket.sizes[0] * bucket.sizes[1] * bucket.sizes[2];
    for (const Operand& operand : operands_) bytes += 1.0 * operand.rows(bucket.sizes) * operand.row_bytes;
    return bucket.count * bytes;
  };
  buckets_ = choose_buckets(items, cost, call_bytes, chosen);

  int64_t size = 2 * count_;
  for (const Operand& operand : operands_) {
    sections_.push_back(size);
    size += count_ + 1 + (operand.is_matrix() ? 2 * count_ : 0);
  }
  staged_ = staging_table(size, device);
  int64_t *order = staged_.mutable_data_ptr<int64_t>(), *ranks = order + count_;
  for (Bucket& bucket : buckets_) bucket.count = 0;
  for (int64_t item = 0; item < count_; ++item) {
    ranks[item] = chosen[item]->first + chosen[item]->count++;
    order[ranks[item]] = item;
  }
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Operand operand = operands_[i];
    int64_t *starts = order + sections_[i], *item_runs = starts + count_ + 1;
    starts[0] = 0;
    for (int64_t slot = 0; slot < count_; ++slot) {
      const Extents& padded = chosen[order[slot]]->sizes;
      starts[slot + 1] = starts[slot] + operand.rows(padded);
      if (!operand.is_matrix()) continue;
      item_runs[slot] = items[order[slot]][operand.inner];
      item_runs[count_ + slot] = padded[operand.inner];
    }
  }
  table_ = upload(staged_, device);
}

Slots Buckets::slots(int operand, const Offsets& items, int64_t lines) const {
  const int64_t* starts = table_.const_data_ptr<int64_t>() + sections_[operand];
  const int64_t total = staged_.const_data_ptr<int64_t>()[sections_[operand] + count_];
  const int64_t* runs = operands_[operand].is_matrix() ? starts + count_ + 1 : nullptr;
  return {items, {{starts}, count_, total}, lines, runs, runs ? runs + count_ : nullptr};
}

Tensor Buckets::allocate(int operand, int64_t lines, int64_t width, const at::TensorOptions& options) const {
  return ragged::allocate(kBuckets, {checked_product(kBuckets, {slots(operand, {}, lines).slots.total, lines}), width},
                          options);
}

Tensor Buckets::pad(int operand, const Tensor& values, const Offsets& items, const Fill& fill) const {
  const Tensor padded = allocate(operand, values.size(0), values.size(2), values.options());
  Sources sources;
  const auto* order = table_.const_data_ptr<int64_t>();
  run_plan(ToSlotsPlan{slots(operand, items, values.size(0)), sources.rows(values, 1), order}, padded, values.size(2),
           fill);
  return padded;
}

Tensor Buckets::unpad(int operand, const Tensor& padded, const Offsets& items, int64_t lines, bool by_row) const {
  const int64_t width = padded.size(1), *ranks = table_.const_data_ptr<int64_t>() + count_;
  const Tensor values = ragged::allocate(
      kBuckets, by_row ? Shape{items.total, lines, width} : Shape{lines, items.total, width}, padded.options());
  Sources sources;
  const Slots layout = slots(operand, items, lines);
  const Rows rows = sources.rows(padded);
  run_plan(by_row ? Plan(FromSlotsByRowPlan{layout, rows, ranks}) : FromSlotsPlan{layout, rows, ranks}, values, width);
  return values;
}

Tensor Buckets::part(int number, const Tensor& padded, const Bucket& bucket, int64_t lines) const {
  const Operand operand = operands_[number];
  const int64_t first = staged_.const_data_ptr<int64_t>()[sections_[number] + bucket.first] * lines;
  const int64_t rows = bucket.sizes[operand.outer],
                width = operand.is_matrix() ? bucket.sizes[operand.inner] : padded.size(1);
  return padded.as_strided({bucket.count, lines, rows, width}, {lines * rows * width, rows * width, width, 1},
                           first * padded.size(1));
}

void read_lengths(const char* name, const CheckedOffsets& offsets, int dim, std::vector<Extents>& items) {
  const Tensor copy = read_on_host(name, offsets.tensor);
  const Offsets on_host{{copy.const_data_ptr(), offsets.starts.narrow}, offsets.items, offsets.total};
  if (!checks_on_host(offsets.tensor.device())) check_host_offsets(name, "offsets", on_host);
  items.resize(offsets.items, {1, 1, 1});
  for (int64_t item = 0; item < offsets.items; ++item) items[item][dim] = on_host.length(item);
}

Tensor map_in_buckets(const char* name, const Tensor& offsets, const PaddedInputs& inputs, DenseFunction dense) {
  const Tensor& first = inputs[0].first;
  const CheckedOffsets rows(name, first, offsets);
  const int64_t width = elements_from(first, 1);
  std::vector<Extents> sizes;
  read_lengths(name, rows, 0, sizes);
  if (first.numel() == 0) return allocate(name, first.sym_sizes(), first.options());
  const Buckets buckets(sizes, {{0, 0, 4 * width * first.element_size()}}, 0, first.device());
  const Tensor lengths = staging_table(rows.items, first.device());
  for (int64_t slot = 0; slot < rows.items; ++slot) lengths.data_ptr<int64_t>()[slot] = sizes[buckets.item_in(slot)][0];
  std::vector<Tensor> padded;
  for (const auto& [values, fill] : inputs) {
    const Fill filler(name, "fill", fill, first.scalar_type());
    padded.push_back(buckets.pad(0, values.reshape({1, rows.total, width}), rows, filler));
  }
  for (const Bucket& bucket : buckets) {
    if (bucket.sizes[0] == 0) continue;
    std::vector<Tensor> parts;
    for (const Tensor& all : padded) parts.push_back(buckets.part(0, all, bucket, 1).select(1, 0));
    parts[0].copy_(dense(parts, lengths.narrow(0, bucket.first, bucket.count)));
  }
  return buckets.unpad(0, padded[0], rows, 1).view(first.sizes());
}

void multiply_into(const Tensor& target, const Tensor& a, const Tensor& b) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor out = target;
  if (out.numel() == 0 || a.numel() == 0) {
    out.zero_();
  } else if (at::isIntegralType(a.scalar_type(), false) && !checks_on_host(a.device())) {
    out.copy_(integer_product(a, b));
  } else if (out.dtype() == a.dtype()) {
    at::bmm_out(out, a, b);
  } else if (a.is_cuda() && compute_capability(a.device()) >= 80 &&
             !at::globalContext().allowFP16AccumulationCuBLAS()) {
    at::bmm_out(out, a, b, out.scalar_type());
  } else {
    at::bmm_out(out, a.to(out.dtype()), b.to(out.dtype()));
  }
}

}  // namespace ragged
