#include "ops/sparse_indices.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>

#include "ops/copying.h"
#include "ops/operator.h"

namespace ragged {
namespace {

// A pattern as the kernels take it.
class CheckedEntries : public Entries {
 public:
  // An entry's key is its place in a tensor with these sizes and strides, or in a contiguous one.
  CheckedEntries(const Pattern& pattern, at::IntArrayRef shape, at::IntArrayRef strides = {}) : Entries{} {
    const int64_t first = pattern.compressed.has_value();
    check_plain(kSparseMul, "indices", pattern.indices, 0);
    check_index_dtype(kSparseMul, "indices", pattern.indices);
    TORCH_CHECK(first ? pattern.indices.dim() == 1 && pattern.dims() == 2
                      : pattern.indices.dim() == 2 && pattern.indices.size(0) == pattern.dims(),
                kSparseMul, ": indices has shape ", pattern.indices.sizes(), ", which does not fit the sparse size ",
                c10::SymIntArrayRef(pattern.size), ".");
    TORCH_CHECK(pattern.dims() <= kMaxDims, kSparseMul, ": at most ", kMaxDims, " sparse dims are supported, but got ",
                pattern.dims(), ".");
    TORCH_CHECK(shape.size() == pattern.size.size(), kSparseMul, ": shape ", shape,
                " does not broadcast to the sparse size ", c10::SymIntArrayRef(pattern.size), ".");
    checked_product(kSparseMul, shape);
    indices_ = pattern.indices.stride(-1) == 1 ? pattern.indices : pattern.indices.contiguous();
    count = indices_.size(-1);
    dims = pattern.dims() - first;
    uint64_t contiguous_stride = 1;
    for (int64_t d = pattern.dims() - 1; d >= 0; contiguous_stride *= shape[d--]) {
      const int64_t size = checked_size(kSparseMul, "size", pattern.size[d]);
      TORCH_CHECK(shape[d] == size || shape[d] == 1, kSparseMul, ": shape ", shape,
                  " does not broadcast to the sparse size ", c10::SymIntArrayRef(pattern.size), ".");
      TORCH_CHECK(size > 0 || count == 0, kSparseMul, ": sparse dim ", d, " has size 0, but there are ", count,
                  " entries.");
      const int64_t weight = shape[d] == 1 ? 0 : strides.empty() ? contiguous_stride : strides[d];
      if (d < first) {
        row_weight = weight;
        continue;
      }
      const auto* data = static_cast<const char*>(indices_.const_data_ptr());
      if (!first && count > 0) data += d * indices_.stride(0) * indices_.itemsize();
      axes[d - first] = {{data, indices_.scalar_type() == at::kInt}, size, weight};
    }
    if (!first) return;
    check_same_device(kSparseMul, "crow_indices", *pattern.compressed, "col_indices", indices_);
    rows = compressed_.emplace(kSparseMul, *pattern.compressed, count, "crow_indices");
    TORCH_CHECK(rows.items == pattern.size[0], kSparseMul, ": crow_indices has ", rows.items + 1,
                " entries, but there are ", pattern.size[0], " rows.");
  }

  // Runs a kernel, which returns false on the CPU if an index is out of range.
  template <class Call>
  void run(const Call& call) const {
    if (count == 0 || call(On(indices_.device())->sparse)) return;
    for (int64_t d = 0; d < dims; ++d) {
      for (int64_t i = 0; i < count; ++i) {
        TORCH_CHECK(within(axes[d].indices[i], axes[d].size), kSparseMul, ": entry ", i, " has index ",
                    axes[d].indices[i], ", which is out of range for a sparse dim of size ", axes[d].size, ".");
      }
    }
  }

 private:
  Tensor indices_;
  std::optional<CheckedOffsets> compressed_;
};

Pattern pattern_of(const MaybeTensor& compressed, const Tensor& indices, c10::SymIntArrayRef size) {
  return {compressed, indices, Shape(size)};
}

Tensor sparse_keys(const MaybeTensor& compressed, const Tensor& indices, c10::SymIntArrayRef size,
                   c10::SymIntArrayRef shape) {
  for (const SymInt& each : shape) checked_size(kSparseMul, "size", each);
  const CheckedEntries entries(pattern_of(compressed, indices, size), C10_AS_INTARRAYREF_SLOW(shape));
  Tensor keys = allocate(kSparseMul, {entries.count}, indices.options().dtype(at::kLong));
  entries.run([&](const SparseKernels& kernels) { return kernels.keys(entries, keys.data_ptr<int64_t>()); });
  return keys;
}

Tensor sparse_gather(const Tensor& given, const MaybeTensor& compressed, const Tensor& indices,
                     c10::SymIntArrayRef size, const MaybeTensor& values) {
  const int64_t dims = size.size();
  check_plain(kSparseMul, "dense", given, dims);
  check_same_device(kSparseMul, "indices", indices, "dense", given);
  const Tensor dense = flat_stride(given, dims, given.dim()) ? given : given.contiguous();
  const CheckedEntries entries(pattern_of(compressed, indices, size), dense.sizes().slice(0, dims),
                               dense.strides().slice(0, dims));
  Tensor output = allocate(kSparseMul, shape_of({entries.count}, dense, dims), dense.options());
  Tensor factors;
  if (values) {
    check_like(kSparseMul, "the sparse values", *values, output, output.sym_sizes());
    factors = values->contiguous();
  }
  if (output.numel() == 0) return output;
  const Gather gather{dense.const_data_ptr(),
                      *flat_stride(dense, dims, dense.dim()),
                      values ? factors.const_data_ptr() : nullptr,
                      elements_from(dense, dims),
                      output.mutable_data_ptr(),
                      dense.scalar_type()};
  entries.run([&](const SparseKernels& kernels) { return kernels.gather(entries, gather); });
  return output;
}

// The adjoint of the gather.
Tensor scatter_sum(const Tensor& values, const Pattern& pattern, const Shape& shape) {
  const auto leading = c10::SymIntArrayRef(shape).slice(0, pattern.dims());
  SymInt rows = 1;
  for (const SymInt& size : leading) rows *= size;
  // new_zeros, so that torch.func sees a tensor of its own level.
  return values.new_zeros_symint(shape_of({rows}, values, 1))
      .index_add_(0, flat_positions(pattern, leading), values)
      .view_symint(shape);
}

Tensor sparse_gather_with_history(const Tensor& dense, const MaybeTensor& compressed, const Tensor& indices,
                                  c10::SymIntArrayRef size, const MaybeTensor& maybe_values) {
  Tensor output = Operator<sparse_gather>::below_autograd(dense, compressed, indices, size, maybe_values);
  const Tensor values = maybe_values.value_or(Tensor());
  if (!needs_history({dense, values})) return output;
  const bool values_train = values.defined() && values.requires_grad();
  record("SparseGatherBackward", {dense, values}, output,
         {compressed.value_or(Tensor()), indices, values_train ? dense : Tensor(),
          dense.requires_grad() ? values : Tensor()},
         [size = Shape(size), shape = shape_of({}, dense, 0)](const Backward& b) {
           const Pattern pattern{if_defined(b.saved[0]), b.saved[1], size};
           const Tensor &dense = b.saved[2], &values = b.saved[3];
           Tensors grads(2);
           if (b.needs[0]) grads[0] = scatter_sum(values.defined() ? b.grad * values.conj() : b.grad, pattern, shape);
           if (b.needs[1]) {
             grads[1] = gather_mul(dense, pattern, b.grad.conj()).conj();  // conjugates no more than the entries
           }
           return grads;
         });
  return output;
}

// The positions in a and in b of the keys that both have, as rows of shape (1, shared). It may overwrite a.
std::pair<Tensor, Tensor> match_keys(const Tensor& a, const Tensor& b) {
  const int64_t count = b.numel() > 0 ? a.numel() : 0;
  const Tensor partners = allocate(kSparseMul, {count}, a.options());
  int64_t* partner = partners.mutable_data_ptr<int64_t>();
  TORCH_CHECK(
      count == 0 ||
          On(a.device())
              ->sparse.match(a.const_data_ptr<int64_t>(), count, b.const_data_ptr<int64_t>(), b.numel(), partner),
      kSparseMul, ": the entries of two sparse operands must be sorted and distinct. Coalesce a COO tensor, and sort ",
      "the indices within each row of a compressed one.");
  if (!checks_on_host(a.device())) {
    const Tensor in_a = partners.ge(0).nonzero().view({1, -1});
    return {in_a, partners.take(in_a)};
  }
  int64_t shared = 0;  // in place and without a branch, which would be mispredicted
  int64_t* position = a.mutable_data_ptr<int64_t>();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t found = partner[i];
    position[shared] = i;
    partner[shared] = found;
    shared += found >= 0;
  }
  const auto row = [&](const int64_t* source) {
    Tensor result = allocate(kSparseMul, {1, shared}, a.options());
    std::copy_n(source, shared, result.mutable_data_ptr<int64_t>());
    return result;
  };
  return {row(position), row(partner)};
}

// The entries that both patterns have: their positions in each, and their indices.
std::tuple<Tensor, Tensor, Tensor> sparse_intersect(const MaybeTensor& compressed, const Tensor& indices,
                                                    const MaybeTensor& other_compressed, const Tensor& other_indices,
                                                    c10::SymIntArrayRef size) {
  check_same_device(kSparseMul, "indices", indices, "other_indices", other_indices);
  const auto [in_a, in_b] = match_keys(sparse_keys(compressed, indices, size, size),
                                       sparse_keys(other_compressed, other_indices, size, size));
  const int64_t shared = in_a.numel(), dims = compressed ? 1 : size.size(), bytes = indices.itemsize();
  const Tensor kept = allocate(kSparseMul, compressed ? Shape{shared} : Shape{dims, shared}, indices.options());
  const CheckedEntries entries({std::nullopt, in_a, {indices.size(-1)}}, {indices.size(-1)}, {indices.stride(-1)});
  for (int64_t d = 0; d < dims; ++d) {
    entries.run([&](const SparseKernels& kernels) {
      return kernels.gather(
          entries, {static_cast<const char*>(indices.const_data_ptr()) + d * indices.stride(0) * bytes, 0, nullptr, 1,
                    static_cast<char*>(kept.mutable_data_ptr()) + d * shared * bytes, kept.scalar_type()});
    });
  }
  return {in_a, in_b, kept};
}

void check_values(const Pattern& pattern, const Tensor& values) {
  check_plain(kSparseMul, "values", values, 1);
  TORCH_CHECK(expect_equal(values.sym_size(0), pattern.count()), kSparseMul, ": values has ", values.sym_size(0),
              " entries, but the indices have ", pattern.count(), ".");
}

// `size` is that of the whole sparse tensor.
Pattern checked_pattern(const MaybeTensor& compressed, const Tensor& indices, const Tensor& values,
                        c10::SymIntArrayRef size) {
  check_plain(kSparseMul, "indices", indices, 1);
  const int64_t dims = static_cast<int64_t>(size.size()) - (values.dim() - 1);
  bool fits = values.dim() > 0 && dims >= 0;
  for (int64_t d = 1; fits && d < values.dim(); ++d) fits = expect_equal(values.sym_size(d), size[dims + d - 1]);
  TORCH_CHECK(fits, kSparseMul, ": values has shape ", values.sym_sizes(), ", which does not fit the size ", size, ".");
  const Pattern pattern = pattern_of(compressed, indices, size.slice(0, dims));
  check_values(pattern, values);
  return pattern;
}

Tensor mul_dense(const MaybeTensor& compressed, const Tensor& indices, const Tensor& values, c10::SymIntArrayRef size,
                 const Tensor& dense) {
  const Pattern pattern = checked_pattern(compressed, indices, values, size);
  TORCH_CHECK(at::is_expandable_to(dense.sym_sizes(), size), kSparseMul, ": shape ", dense.sym_sizes(),
              " does not broadcast to the size ", size, ".");
  // A 0-dim tensor promotes like a number.
  const Tensor factor = dense.dim() == 0 ? dense.to(at::result_type(values, dense)) : dense;
  return gather_mul(with_dims(factor, size.size()), pattern, values);
}

Tensor coo_mul_dense(const Tensor& indices, const Tensor& values, c10::SymIntArrayRef size, const Tensor& dense) {
  return mul_dense(std::nullopt, indices, values, size, dense);
}

Tensor csr_mul_dense(const Tensor& crow, const Tensor& col, const Tensor& values, c10::SymIntArrayRef size,
                     const Tensor& dense) {
  return mul_dense(crow, col, values, size, dense);
}

std::tuple<Tensor, Tensor> coo_mul_coo(const Tensor& indices, const Tensor& values, const Tensor& other_indices,
                                       const Tensor& other_values, c10::SymIntArrayRef size) {
  const auto [pattern, product] = mul_matching(checked_pattern({}, indices, values, size), values,
                                               checked_pattern({}, other_indices, other_values, size), other_values);
  return {product, pattern.indices};
}

std::tuple<Tensor, Tensor, Tensor> csr_mul_csr(const Tensor& crow, const Tensor& col, const Tensor& values,
                                               const Tensor& other_crow, const Tensor& other_col,
                                               const Tensor& other_values, c10::SymIntArrayRef size) {
  const auto [pattern, product] =
      mul_matching(checked_pattern(crow, col, values, size), values,
                   checked_pattern(other_crow, other_col, other_values, size), other_values);
  return {product, *pattern.compressed, pattern.indices};
}

}  // namespace

Tensor with_dims(Tensor tensor, int64_t dims, int64_t at) {
  while (tensor.dim() < dims) tensor = tensor.unsqueeze(at);
  return tensor;
}

Tensor gather_mul(const Tensor& dense, const Pattern& pattern, const MaybeTensor& values) {
  const auto gather = [&](const MaybeTensor& factors) {
    return Operator<sparse_gather>::call(dense, pattern.compressed, pattern.indices, pattern.size, factors);
  };
  if (!values) return gather(std::nullopt);
  const auto dtype = c10::promoteTypes(values->scalar_type(), dense.scalar_type());
  bool fused = dtype == dense.scalar_type() && values->dim() - 1 == dense.dim() - pattern.dims();
  for (int64_t d = 1; fused && d < values->dim(); ++d) {
    fused = TORCH_GUARD_OR_FALSE(values->sym_size(-d).sym_eq(dense.sym_size(-d)));
  }
  return fused ? gather(values->scalar_type() == dtype ? *values : values->to(dtype)) : *values * gather(std::nullopt);
}

Tensor flat_positions(const Pattern& pattern, c10::SymIntArrayRef shape) {
  return Operator<sparse_keys>::call(pattern.compressed, pattern.indices, pattern.size, shape);
}

Pattern checked_copy(const Pattern& pattern) {
  const CheckedEntries entries(pattern, std::vector<int64_t>(pattern.dims(), 1));
  const Tensor indices = allocate(kSparseMul, pattern.indices.sym_sizes(), pattern.indices.options());
  entries.run([&](const SparseKernels& kernels) { return kernels.copy_indices(entries, indices.data_ptr()); });
  if (!pattern.compressed) return {std::nullopt, indices, pattern.size};
  return {
      allocate(kSparseMul, pattern.compressed->sym_sizes(), pattern.compressed->options()).copy_(*pattern.compressed),
      indices, pattern.size};
}

std::pair<Pattern, Tensor> mul_matching(const Pattern& a, const Tensor& a_values, const Pattern& b,
                                        const Tensor& b_values) {
  TORCH_CHECK(a.dims() == b.dims(), kSparseMul, ": the operands have ", a.dims(), " and ", b.dims(), " sparse dims.");
  const auto [in_a, in_b, indices] =
      Operator<sparse_intersect>::call(a.compressed, a.indices, b.compressed, b.indices, a.size);
  Tensor values =
      gather_mul(b_values, {std::nullopt, in_b, {b.count()}}, gather_mul(a_values, {std::nullopt, in_a, {a.count()}}));
  if (!a.compressed) return {{std::nullopt, indices, a.size}, values};
  const Tensor starts = a.compressed->to(at::kLong).contiguous();
  return {{at::searchsorted(in_a[0], starts, /*out_int32=*/a.compressed->scalar_type() == at::kInt), indices, a.size},
          values};
}

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  Operator<sparse_keys>::define(
      library, "_sparse_keys(Tensor? compressed, Tensor indices, SymInt[] size, SymInt[] shape) -> Tensor");
  Operator<sparse_gather>::define(
      library,
      "_sparse_gather(Tensor dense, Tensor? compressed, Tensor indices, SymInt[] size, Tensor? values) -> Tensor",
      sparse_gather_with_history);
  Operator<sparse_intersect>::define(library,
                                     "_sparse_intersect(Tensor? compressed, Tensor indices, Tensor? other_compressed, "
                                     "Tensor other_indices, SymInt[] size) -> (Tensor, Tensor, Tensor)",
                                     nullptr, {kMayWait});
  define_composite(library, "coo_mul_dense(Tensor indices, Tensor values, SymInt[] size, Tensor dense) -> Tensor",
                   coo_mul_dense);
  define_composite(
      library,
      "csr_mul_dense(Tensor crow_indices, Tensor col_indices, Tensor values, SymInt[] size, Tensor dense) -> Tensor",
      csr_mul_dense);
  define_composite(
      library,
      "coo_mul_coo(Tensor indices, Tensor values, Tensor other_indices, Tensor other_values, SymInt[] size) "
      "-> (Tensor values, Tensor indices)",
      coo_mul_coo);
  define_composite(library,
                   "csr_mul_csr(Tensor crow_indices, Tensor col_indices, Tensor values, Tensor other_crow_indices, "
                   "Tensor other_col_indices, Tensor other_values, SymInt[] size) "
                   "-> (Tensor values, Tensor crow_indices, Tensor col_indices)",
                   csr_mul_csr);
}

}  // namespace ragged
