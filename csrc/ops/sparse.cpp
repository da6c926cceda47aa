// sparse_mul and sparse_zero_. Between `open` and `close`, all is dense arithmetic that autograd follows by itself.
#include <ATen/ExpandUtils.h>
#include <ATen/ScalarOps.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>

#include "core/memory.h"
#include "ops/operator.h"
#include "ops/sparse_layouts.h"

namespace ragged {
namespace {

bool is_sparse(const Tensor& tensor) {
  return tensor.is_sparse() || tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::SparseCsr));
}

// Every pair of an element of `a` and one of `b` that meet under broadcasting.
struct Pairs {
  Pattern pattern;
  Tensor in_a;
  Tensor in_b;
};

Pairs find_pairs(const Pattern& a, const Pattern& b) {
  Shape shared = a.size, size = a.size;
  for (int64_t d = 0; d < a.dims(); ++d) {
    if (a.size[d] != b.size[d]) shared[d] = 1;
    if (a.size[d] == 1) size[d] = b.size[d];
  }
  const Tensor a_keys = flat_positions(a, shared);
  const auto [b_keys, order] = flat_positions(b, shared).sort();
  const Tensor ends = at::searchsorted(b_keys, a_keys, false, /*right=*/true);
  const Tensor counts = ends - at::searchsorted(b_keys, a_keys), in_a = at::repeat_interleave(counts);
  const Tensor in_b =
      order.index_select(0, at::arange(in_a.size(0), in_a.options()) + (ends - counts.cumsum(0)).index_select(0, in_a));
  // Where one of the two broadcasts, its index is 0.
  return {{std::nullopt, a.indices.index_select(1, in_a).maximum(b.indices.index_select(1, in_b)), size}, in_a, in_b};
}

std::pair<Elements, Elements> split_alike(const Parts& a, const Parts& b, int64_t dims) {
  const auto dense_dims = [](const Format& format) -> int64_t { return format.size.size() - format.sparse_dims; };
  const int64_t sparse_dims = dims - lesser(dense_dims(a.format), dense_dims(b.format));
  return {split_entries(a, dims, sparse_dims), split_entries(b, dims, sparse_dims)};
}

bool same_entries(const Parts& a, const Parts& b) {
  const auto equal = [](const Tensor& x, const Tensor& y) {
    return x.dtype() == y.dtype() && x.sizes() == y.sizes() &&
           ((x.const_data_ptr() == y.const_data_ptr() && x.strides() == y.strides()) || x.equal(y));
  };
  return a.format == b.format && a.pattern.compressed.has_value() == b.pattern.compressed.has_value() &&
         equal(a.pattern.indices, b.pattern.indices) &&
         (!a.pattern.compressed || equal(*a.pattern.compressed, *b.pattern.compressed));
}

Tensor close(const Parts& parts);

// Parts without their values, whose indices are saved through autograd.
Tensors saved_indices(const Parts& parts) {
  return {parts.pattern.compressed.value_or(Tensor()), parts.pattern.indices};
}

Parts restored(const Format& format, const Tensors& saved, const Tensor& values) {
  return {format, {if_defined(saved[0]), saved[1], format.grid()}, values, true};
}

// Takes `sparse` apart, with values that track its gradient. Those need distinct entries.
Parts open(const Tensor& sparse, bool coalesce = true) {
  Parts parts = take_apart(sparse);
  if (coalesce && !parts.coalesced) {
    checked_copy(parts.pattern);  // torch's coalesce would merge a stray entry into another
    return open(sparse.coalesce());
  }
  if (!needs_history(sparse)) return parts;
  parts.values = parts.values.tensor_data();
  parts.values.unsafeGetTensorImpl()->set_version_counter(sparse.unsafeGetTensorImpl()->version_counter());
  record("SparseValuesBackward", sparse, parts.values, saved_indices(parts),
         [format = parts.format](const Backward& b) {
           Parts grad = restored(format, b.saved, b.grad);
           grad.pattern = checked_copy(grad.pattern);
           return Tensors{close(grad)};
         });
  return parts;
}

// What `source`, of any layout, holds at the entries of `at`, which needs no values.
Tensor sample(const Tensor& source, Parts at) {
  if (!is_sparse(source)) return gather_mul(at.format.tiled(source), at.pattern);
  const Parts parts = open(source);
  if (same_entries(parts, at)) return parts.values;
  Shape shape{at.pattern.count()};
  shape.append(at.format.entry_shape());
  at.values = at.pattern.indices.new_empty({}).expand_symint(shape);
  const auto [wanted, held] = split_alike(at, parts, source.dim());
  const Pairs pairs = find_pairs(wanted.pattern, held.pattern);
  return group_elements({pairs.pattern, held.values.index_select(0, pairs.in_b)}, at.format, at.pattern).values;
}

Tensor close(const Parts& parts) {
  Tensor sparse = assemble(parts);
  if (!needs_history(parts.values)) return sparse;
  record("SparseTensorBackward", parts.values, sparse, saved_indices(parts),
         [format = parts.format](const Backward& b) {
           return Tensors{sample(b.grad, restored(format, b.saved, Tensor()))};
         });
  return sparse;
}

Tensor as(const Tensor& values, at::ScalarType dtype) {
  return values.scalar_type() == dtype ? values : values.to(dtype);
}

Tensor scaled(const Tensor& values, const Tensor& number) {
  if (values.nbytes() < kHugePageThreshold || needs_history({values, number})) return values * number;
  Tensor output = allocate(kSparseMul, values.sym_sizes(), values.options());
  return at::mul_out(output, values, number);
}

Tensor mul_dense(const Tensor& sparse, const Tensor& dense, at::IntArrayRef size, at::ScalarType dtype, bool coalesce) {
  Parts parts = broadcast(open(sparse, coalesce), size);
  if (dense.dim() == 0) {
    parts.values = scaled(as(parts.values, dtype), dense);
  } else {
    parts.values = as(gather_mul(parts.format.tiled(dense), parts.pattern, as(parts.values, dtype)), dtype);
  }
  // Repeated entries can be multiplied one by one, but not by inf: 2 * inf - 1 * inf is nan.
  const bool inexact =
      !parts.coalesced && !at::isIntegralType(dtype, true) && !parts.values.sum().isfinite().item<bool>();
  return inexact ? mul_dense(sparse, dense, size, dtype, true) : close(parts);
}

Tensor mul_sparse(const Tensor& self, const Tensor& other, at::IntArrayRef size, at::ScalarType dtype) {
  Parts a = open(self), b = self.is_same(other) ? a : open(other);
  a.values = as(a.values, dtype);
  b.values = as(b.values, dtype);
  const Format format = a.format.resized(size);
  if (a.format == b.format && !format.batched()) {
    const auto [pattern, values] = mul_matching(a.pattern, a.values, b.pattern, b.values);
    return close({format, pattern, values, true});
  }
  const auto [x, y] = split_alike(a, b, size.size());
  const Pairs pairs = find_pairs(x.pattern, y.pattern);
  const Tensor values = x.values.index_select(0, pairs.in_a) * y.values.index_select(0, pairs.in_b);
  const auto kept = format.batched() ? std::optional(broadcast(a, size).pattern) : std::nullopt;
  return close(group_elements({pairs.pattern, values}, format, kept));
}

Tensor sparse_mul(const Tensor& self, const Tensor& other);

// For real operands of the product's format and dtype: one node in place of three, which dominate a small backward
// pass.
void record_product(const Tensor& self, const Tensor& other, const Tensor& product) {
  const Parts parts = take_apart(product);
  Tensors saved = saved_indices(parts);
  saved.push_back(self.requires_grad() ? other : Tensor());
  saved.push_back(other.requires_grad() ? self : Tensor());
  record("SparseMulBackward", {self, other}, product, saved, [format = parts.format](const Backward& b) {
    Parts entries = restored(format, b.saved, Tensor());
    Tensor masked = b.grad;
    if (!is_sparse(b.grad) || !same_entries(take_apart(b.grad), entries)) {
      entries.values = sample(b.grad, entries);
      masked = close(entries);
    }
    Tensors grads(2);
    for (const int i : {0, 1}) {
      if (b.needs[i]) grads[i] = sparse_mul(masked, b.saved[2 + i]);
    }
    return grads;
  });
}

Tensor sparse_mul(const Tensor& self, const Tensor& other) {
  if (!is_sparse(self) && is_sparse(other)) return sparse_mul(other, self);
  TORCH_CHECK(is_sparse(self), kSparseMul, ": one operand must be sparse, but the layouts are ", self.layout(), " and ",
              other.layout(), ". Use torch.mul.");
  if (!is_sparse(other)) check_plain(kSparseMul, "the other operand", other, 0);
  const bool is_number = !is_sparse(other) && other.dim() == 0 && other.is_cpu();
  if (!is_number) check_same_device(kSparseMul, "the sparse operand", self, "the other", other);
  const at::DimVector size = at::infer_size_dimvector(self.sizes(), other.sizes());
  checked_product(kSparseMul, size);
  const auto dtype = at::result_type(self, other);
  const bool tracked = needs_history({self, other});
  const auto multiply = [&] {
    if (is_sparse(other)) return mul_sparse(self, other, size, dtype);
    // Repeated entries add up in their own dtype, and each would count again in a gradient.
    return mul_dense(self, other, size, dtype, dtype != self.scalar_type() || tracked);
  };
  const auto like_product = [&](const Tensor& operand) {
    const Format format = Format(self).resized(size);
    return is_sparse(operand) && operand.scalar_type() == dtype && !format.batched() && Format(operand) == format;
  };
  if (!tracked || c10::isComplexType(dtype) || self.is_same(other) || !like_product(self) ||
      ((other.requires_grad() || is_sparse(other)) && !like_product(other)))
    return multiply();
  Tensor product;
  {
    const at::NoGradGuard untracked;
    product = multiply();
  }
  record_product(self, other, product);
  return product;
}

Tensor sparse_mul_scalar(const Tensor& self, const Scalar& other) {
  return sparse_mul(self, at::native::wrapped_scalar_tensor(other));
}

// Replaces the arrays, since the user's own tensors may share the old ones.
void clear_entries(const Tensor& self) {
  const Format format(self);
  Shape shape = format.grid();
  const auto empty = [&](const Shape& sizes, at::ScalarType dtype) {
    return allocate("sparse_zero_", sizes, self.options().layout(at::kStrided).dtype(dtype));
  };
  Shape values_shape = format.is_coo() ? Shape() : Shape(shape.begin(), shape.end() - 2);
  values_shape.push_back(0);
  const Tensor indices = empty(format.is_coo() ? Shape{format.sparse_dims, 0} : values_shape, format.index_dtype);
  values_shape.append(format.entry_shape());
  const Tensor values = empty(values_shape, self.scalar_type());
  if (format.is_coo()) {
    auto* impl = static_cast<at::SparseTensorImpl*>(self.unsafeGetTensorImpl());
    impl->set_indices_and_values_unsafe(indices, values);
    impl->set_coalesced(true);
    return;
  }
  shape.pop_back();
  shape.back() += 1;
  static_cast<at::SparseCsrTensorImpl*>(self.unsafeGetTensorImpl())
      ->set_member_tensors(empty(shape, format.index_dtype).zero_(), indices, values, at::IntArrayRef(format.size));
}

Tensor& sparse_zero_(Tensor& self) {
  TORCH_CHECK(is_sparse(self), "sparse_zero_: self must be sparse, but its layout is ", self.layout(),
              ". Use zero_().");
  self.unsafeGetTensorImpl()->bump_version();
  clear_entries(self);
  return self;
}

Tensor& sparse_zero_with_history(Tensor& self) {
  const bool tracked = needs_history(self);
  TORCH_CHECK(!tracked || !self.is_leaf(), "sparse_zero_: a leaf that requires grad cannot be changed in place.");
  TORCH_CHECK(!tracked || !self.is_view(), "sparse_zero_: a view that requires grad cannot be changed in place.");
  Operator<sparse_zero_>::below_autograd(self);
  if (!tracked) return self;
  record("SparseZeroBackward", self, self, {},
         [empty = assemble(take_apart(self))](const Backward&) { return Tensors{empty.clone()}; });
  return self;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  define_composite(library, "sparse_mul(Tensor self, Tensor other) -> Tensor", sparse_mul);
  define_composite(library, "sparse_mul.Scalar(Tensor self, Scalar other) -> Tensor", sparse_mul_scalar);
  Operator<sparse_zero_>::define(library, "sparse_zero_(Tensor(a!) self) -> Tensor(a!)", sparse_zero_with_history);
}

}  // namespace ragged
