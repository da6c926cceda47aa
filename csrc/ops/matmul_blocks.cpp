// A matrix product for each item and head, where all three sizes may differ from item to item.
#include <ATen/ops/stack.h>

#include "core/host_copy.h"
#include "ops/blocks.h"
#include "ops/buckets.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

constexpr const char* kMatmulBlocks = "matmul_blocks";

// Where the matrices of a, of b and of the result start. They are checked on the host, where `sizes` is.
struct Starts {
  Starts(const Tensor& a, const Tensor& b, const Tensor& sizes, std::optional<int64_t> total)
      : of_a(of(sizes.slice(1, 0, 2), a.size(1), "the running sum of the sizes in a")),
        of_b(of(sizes.slice(1, 1, 3), b.size(1), "the running sum of the sizes in b")),
        of_out(of(sizes.slice(1, 0, 3, 2), total, "the running sum of the sizes in the result")) {}

  static CheckedOffsets of(const Tensor& sizes, std::optional<int64_t> total, const char* name) {
    const CheckedOffsets offsets(kMatmulBlocks, block_offsets(kMatmulBlocks, sizes), total, name);
    offsets.check_on_device();
    return offsets;
  }

  CheckedOffsets of_a, of_b, of_out;
};

Tensor multiply_in_buckets(const Tensor& a, const Tensor& b, const IndexVector& table, const Starts& starts,
                           bool transpose_a, bool transpose_b) {
  const int64_t heads = a.size(0), count = starts.of_a.items;
  std::vector<Extents> sizes(count);
  for (int64_t i = 0; i < 3 * count; ++i) sizes[i / 3][i % 3] = table[i];
  const int64_t bytes = 3 * heads * a.element_size();
  const Operand in_a = transpose_a ? Operand{1, 0, bytes} : Operand{0, 1, bytes};
  const Operand in_b = transpose_b ? Operand{2, 1, bytes} : Operand{1, 2, bytes};
  const Buckets buckets(sizes, {in_a, in_b, {0, 2, bytes}}, heads / 8, a.device());
  const Tensor staged = staging_table(3 * (count + 1), a.device()).view({3, -1});
  const CheckedOffsets* on_host[] = {&starts.of_a, &starts.of_b, &starts.of_out};
  for (int i = 0; i < 3; ++i) staged[i].copy_(on_host[i]->tensor);
  const Tensor sent = upload(staged, a.device());
  const auto offsets = [&](int i) { return Offsets{{sent[i].const_data_ptr()}, count, on_host[i]->total}; };

  const Tensor left = buckets.pad(0, a.unsqueeze(2), offsets(0)), right = buckets.pad(1, b.unsqueeze(2), offsets(1));
  const Tensor out = buckets.allocate(2, heads, 1, a.options());
  for (const Bucket& bucket : buckets) {
    const auto matrices = [&](int operand, const Tensor& padded, bool transposed) {
      const Tensor stored = buckets.part(operand, padded, bucket, heads).flatten(0, 1);
      return transposed ? stored.mT() : stored;
    };
    multiply_into(matrices(2, out, false), matrices(0, left, transpose_a), matrices(1, right, transpose_b));
  }
  return buckets.unpad(2, out, offsets(2), heads).squeeze_(2);
}

// The columns of `sizes` in another order, with its host copy.
Tensor reordered(const Tensor& sizes, int first, int second, int third) {
  const auto reorder = [&](const Tensor& x) {
    return at::stack({x.select(1, first), x.select(1, second), x.select(1, third)}, 1);
  };
  const Tensor result = reorder(sizes);
  if (const Tensor copy = host_copy(sizes); copy.defined()) set_host_copy(result, reorder(copy));
  return result;
}

Tensor matmul_blocks(const Tensor& a, const Tensor& b, const Tensor& sizes, bool transpose_a, bool transpose_b,
                     std::optional<SymInt> total_length) {
  check_plain(kMatmulBlocks, "a", a, 0);
  check_plain(kMatmulBlocks, "b", b, 0);
  check_plain(kMatmulBlocks, "sizes", sizes, 0);
  check_same_device(kMatmulBlocks, "a", a, "b", b);
  check_same_device(kMatmulBlocks, "a", a, "sizes", sizes);
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(0) == b.size(0) && sizes.dim() == 2 && sizes.size(1) == 3,
              kMatmulBlocks, ": expected shapes (heads, n), (heads, m) and (B, 3), but got ", a.sizes(), ", ",
              b.sizes(), " and ", sizes.sizes(), ".");
  const auto dtype = a.scalar_type(), wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
  TORCH_CHECK(is_kernel_float(dtype) && b.scalar_type() == dtype, kMatmulBlocks,
              ": the operands must have one floating-point dtype, but are ", dtype, " and ", b.scalar_type(), ".");
  const Tensor on_host = read_on_host(kMatmulBlocks, sizes);
  const Starts starts(a, b, on_host, checked_total(kMatmulBlocks, total_length));
  const IndexVector table(kMatmulBlocks, "sizes", on_host.flatten());
  const auto kernel = On(a.device())->items.matmul_blocks;
  if (!kernel) return multiply_in_buckets(a, b, table, starts, transpose_a, transpose_b);
  const Tensor left = dense_as(a, wide), right = dense_as(b, wide);
  const Tensor out = allocate(kMatmulBlocks, {a.size(0), starts.of_out.total}, left.options());
  if (out.numel() > 0) {
    kernel({table,
            a.size(0),
            wide,
            {left.const_data_ptr(), starts.of_a, transpose_a},
            {right.const_data_ptr(), starts.of_b, transpose_b},
            starts.of_out,
            out.mutable_data_ptr()});
  }
  return dense_as(out, dtype);
}

Tensor with_history(const Tensor& a, const Tensor& b, const Tensor& sizes, bool transpose_a, bool transpose_b,
                    std::optional<SymInt> total_length) {
  Tensor out = Operator<matmul_blocks>::below_autograd(a, b, sizes, transpose_a, transpose_b, total_length);
  if (!needs_history({a, b})) return out;
  record("MatmulBlocksBackward", {a, b}, out,
         {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(), sizes},
         [transpose_a, transpose_b, a_total = a.sym_size(1), b_total = b.sym_size(1)](const Backward& pass) {
           const Tensor &a = pass.saved[0], &b = pass.saved[1], &grad = pass.grad;
           const Tensor& sizes = pass.saved[2];
           constexpr int m = 0, k = 1, n = 2;
           const auto product = Operator<matmul_blocks>::call;
           Tensors grads(2);
           if (pass.needs[0])
             grads[0] = transpose_a ? product(b, grad, reordered(sizes, k, n, m), transpose_b, true, a_total)
                                    : product(grad, b, reordered(sizes, m, n, k), false, !transpose_b, a_total);
           if (pass.needs[1])
             grads[1] = transpose_b ? product(grad, a, reordered(sizes, n, m, k), true, transpose_a, b_total)
                                    : product(a, grad, reordered(sizes, k, m, n), !transpose_a, false, b_total);
           return grads;
         });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<matmul_blocks>::define(library,
                                  "matmul_blocks(Tensor a, Tensor b, Tensor sizes, bool transpose_a=False, "
                                  "bool transpose_b=False, SymInt? total_length=None) -> Tensor",
                                  with_history, {kMayWait});
}

}  // namespace ragged
