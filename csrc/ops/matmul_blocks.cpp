// A matrix product for each item and head, where all three sizes may differ from item to item.
#include <ATen/ops/stack.h>

#include "ops/blocks.h"
#include "ops/items.h"
#include "ops/operator.h"

namespace ragged {
namespace {

Tensor matmul_blocks(const Tensor& a, const Tensor& b, const Tensor& sizes, bool transpose_a, bool transpose_b,
                     std::optional<SymInt> total_length) {
  const char* op = "matmul_blocks";
  check_plain(op, "a", a, 0);
  check_plain(op, "b", b, 0);
  check_plain(op, "sizes", sizes, 0);
  check_same_device(op, "a", a, "b", b);
  check_same_device(op, "a", a, "sizes", sizes);
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(0) == b.size(0) && sizes.dim() == 2 && sizes.size(1) == 3, op,
              ": expected shapes (heads, n), (heads, m) and (B, 3), but got ", a.sizes(), ", ", b.sizes(), " and ",
              sizes.sizes(), ".");
  const auto dtype = a.scalar_type(), wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
  TORCH_CHECK(is_kernel_float(dtype) && b.scalar_type() == dtype, op,
              ": the operands must have one floating-point dtype, but are ", dtype, " and ", b.scalar_type(), ".");
  const auto matrices = [&](int64_t first, int64_t step, std::optional<int64_t> total, const char* name) {
    const CheckedOffsets offsets(op, block_offsets(op, sizes.slice(1, first, first + step + 1, step)), total, name);
    offsets.check_on_device();
    return offsets;
  };
  const auto of_a = matrices(0, 1, a.size(1), "the running sum of the sizes in a");
  const auto of_b = matrices(1, 1, b.size(1), "the running sum of the sizes in b");
  const auto of_out = matrices(0, 2, checked_total(op, total_length), "the running sum of the sizes in the result");
  const IndexVector table(op, "sizes", sizes.flatten());
  const Tensor left = dense_as(a, wide), right = dense_as(b, wide);
  const Tensor out = allocate(op, {a.size(0), of_out.total}, left.options());
  if (out.numel() > 0) {
    On(a.device())
        ->items.matmul_blocks({table,
                               a.size(0),
                               wide,
                               {left.const_data_ptr(), of_a, transpose_a},
                               {right.const_data_ptr(), of_b, transpose_b},
                               of_out,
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
           const Tensors sizes = pass.saved[2].unbind(1);
           const Tensor &m = sizes[0], &k = sizes[1], &n = sizes[2];
           const auto product = Operator<matmul_blocks>::call;
           Tensors grads(2);
           if (pass.needs[0])
             grads[0] = transpose_a ? product(b, grad, at::stack({k, n, m}, 1), transpose_b, true, a_total)
                                    : product(grad, b, at::stack({m, n, k}, 1), false, !transpose_b, a_total);
           if (pass.needs[1])
             grads[1] = transpose_b ? product(grad, a, at::stack({n, m, k}, 1), true, transpose_a, b_total)
                                    : product(a, grad, at::stack({k, m, n}, 1), !transpose_a, false, b_total);
           return grads;
         });
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<matmul_blocks>::define(library,
                                  "matmul_blocks(Tensor a, Tensor b, Tensor sizes, bool transpose_a=False, "
                                  "bool transpose_b=False, SymInt? total_length=None) -> Tensor",
                                  with_history);
}

}  // namespace ragged
