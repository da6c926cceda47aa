#include "ops/sparse_layouts.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/unique_consecutive.h>

#include "core/memory.h"

namespace ragged {
namespace {

// Reading the arrays directly spares a small call a third of its time.
template <class Impl>
const Impl& arrays_of(const Tensor& sparse) {
  const auto* impl = dynamic_cast<const Impl*>(sparse.unsafeGetTensorImpl());
  TORCH_CHECK(impl, kSparseMul,
              ": a sparse tensor wrapped by torch.func or a subclass is not supported. Use coo_mul_dense ",
              "and the other operators on indices and values.");
  return *impl;
}

// A sparse tensor may hold the very tensor that it was built from.
Tensor untracked(const Tensor& values) {
  return values.requires_grad() ? values.tensor_data() : values;
}

int64_t product_of(c10::SymIntArrayRef sizes) {
  return checked_product(kSparseMul, C10_AS_INTARRAYREF_SLOW(sizes));
}

// The coordinates of flat positions in `shape`.
Tensor unravel(Tensor positions, c10::SymIntArrayRef shape) {
  Tensor result = positions.new_empty({static_cast<int64_t>(shape.size()), positions.size(0)});
  for (int64_t d = shape.size() - 1; d >= 0; --d) {
    result[d].copy_(positions.remainder(shape[d]));
    positions = positions.div(shape[d], "trunc");
  }
  return result;
}

// Each column of `indices` `times` in a row, beside the coordinates in `shape` that tell its repeats apart.
std::pair<Tensor, Tensor> repeat_columns(const Tensor& indices, c10::SymIntArrayRef shape) {
  const int64_t entries = indices.size(1), times = entries > 0 ? product_of(shape) : 0;
  checked_product(kSparseMul, {entries, times});
  return {indices.repeat_interleave(times, 1),
          unravel(at::arange(times, indices.options()), shape).repeat({1, entries})};
}

void swap_last_rows(const Tensor& coordinates, int64_t dims) {
  const Tensor pair = coordinates.narrow(0, dims - 2, 2);
  pair.copy_(pair.flip(0));
}

// A batch of compressed matrices, as COO over the grid.
Tensor batched_coordinates(const Tensor& compressed, const Tensor& plain, const Shape& grid) {
  const auto lines = c10::SymIntArrayRef(grid).slice(0, grid.size() - 1);
  const Tensor starts = compressed.to(at::kLong).flatten(0, -2), counts = starts.diff();
  const Tensor bad = starts.select(1, 0)
                         .ne(0)
                         .logical_or(starts.select(1, -1).ne(plain.size(-1)))
                         .logical_or(counts.lt(0).any(1))
                         .logical_or(starts.lt(0).any(1))
                         .nonzero();
  if (bad.numel() > 0) {
    const int64_t batch = bad[0].item<int64_t>();
    const Tensor on_host = starts[batch].cpu().contiguous();
    check_host_offsets(c10::str(kSparseMul, ", in batch ", batch).c_str(), "crow_indices",
                       {{on_host.const_data_ptr()}, counts.size(1), plain.size(-1)});
  }
  return at::cat({unravel(at::repeat_interleave(counts.flatten()), lines), plain.reshape({1, plain.numel()})});
}

}  // namespace

Format::Format(const Tensor& sparse) : layout(sparse.layout()), size(sparse.sizes()), index_dtype(at::kLong) {
  sparse_dims = sparse.dim() - sparse.dense_dim();
  if (is_coo()) return;
  const auto& arrays = arrays_of<at::SparseCsrTensorImpl>(sparse);
  index_dtype = arrays.plain_indices().scalar_type();
  TORCH_CHECK(sparse_dims >= 2 && sparse_dims <= sparse.dim(), kSparseMul, ": values has shape ",
              arrays.values().sizes(), ", which does not fit the size ", sparse.sizes(), ".");
  if (layout != at::kSparseBsr && layout != at::kSparseBsc) return;
  block = at::DimVector(arrays.values().sizes().slice(sparse_dims - 1, 2));
  TORCH_CHECK(
      block[0] > 0 && block[1] > 0 && size[sparse_dims - 2] % block[0] == 0 && size[sparse_dims - 1] % block[1] == 0,
      kSparseMul, ": blocks of ", at::IntArrayRef(block), " do not tile the size ", sparse.sizes(), ".");
}

Shape Format::grid() const {
  Shape grid(size.begin(), size.begin() + sparse_dims);
  for (size_t d = 0; d < block.size(); ++d) grid[sparse_dims - 2 + d] /= block[d];
  if (by_columns()) std::swap(grid[sparse_dims - 2], grid[sparse_dims - 1]);
  return grid;
}

Shape Format::entry_shape() const {
  Shape shape(block.begin(), block.end());
  shape.append(size.begin() + sparse_dims, size.end());
  return shape;
}

Format Format::resized(at::IntArrayRef new_size) const {
  Format format = *this;
  format.sparse_dims += new_size.size() - size.size();
  format.size = at::DimVector(new_size);
  return format;
}

Tensor Format::tiled(const Tensor& dense) const {
  Tensor view = with_dims(dense, size.size());
  const int64_t rows = sparse_dims - 2;
  if (!block.empty()) {
    for (const int64_t d : {1, 0}) {
      const int64_t length = view.size(rows + d), step = length == 1 ? 1 : block[d];
      view = view.unflatten(rows + d, {length / step, step});
    }
    view = view.transpose(rows + 1, rows + 2);
  }
  return by_columns() ? view.transpose(rows, rows + 1) : view;
}

bool Format::operator==(const Format& other) const {
  return layout == other.layout && size == other.size && sparse_dims == other.sparse_dims && block == other.block;
}

Parts take_apart(const Tensor& sparse) {
  at::AutoDispatchBelowADInplaceOrView guard;
  const Format format(sparse);
  const Shape grid = format.grid();
  if (format.is_coo()) {
    const auto& arrays = arrays_of<at::SparseTensorImpl>(sparse);
    return {format, {std::nullopt, arrays.indices(), grid}, untracked(arrays.values()), arrays.coalesced()};
  }
  const auto& arrays = arrays_of<at::SparseCsrTensorImpl>(sparse);
  const Tensor &compressed = arrays.compressed_indices(), &plain = arrays.plain_indices(),
               values = untracked(arrays.values());
  Shape compressed_shape(grid.begin(), grid.end() - 1), plain_shape = compressed_shape;
  compressed_shape.back() += 1;
  plain_shape.back() = plain.size(-1);
  Shape values_shape = plain_shape;
  values_shape.append(format.entry_shape());
  TORCH_CHECK(compressed.sym_sizes().equals(compressed_shape) && plain.sym_sizes().equals(plain_shape) &&
                  values.sym_sizes().equals(values_shape),
              kSparseMul, ": crow_indices, col_indices and values have the shapes ", compressed.sizes(), ", ",
              plain.sizes(), " and ", values.sizes(), ", which do not fit the size ", sparse.sizes(), ".");
  if (!format.batched()) return {format, {compressed, plain, grid}, values, true};
  return {format,
          {std::nullopt, batched_coordinates(compressed, plain, grid), grid},
          values.flatten(0, plain.dim() - 1),
          true};
}

Tensor assemble(const Parts& parts) {
  at::AutoDispatchBelowADInplaceOrView guard;
  const Format& format = parts.format;
  Tensor values = parts.values.contiguous();
  if (values.is_conj() || values.is_neg()) values = values.resolve_conj().resolve_neg();
  values = untracked(values);
  const auto options = values.options().layout(format.layout);
  if (format.is_coo()) {
    return at::_sparse_coo_tensor_with_dims_and_tensors(format.sparse_dims, values.dim() - 1, format.size,
                                                        parts.pattern.indices, values, options, parts.coalesced);
  }
  if (parts.pattern.compressed) {
    return at::_sparse_compressed_tensor_unsafe(*parts.pattern.compressed, parts.pattern.indices, values, format.size,
                                                options);
  }
  // Every batch has the same number of entries.
  const Shape grid = format.grid();
  Shape shape(grid.begin(), grid.end() - 2);
  const int64_t batches = product_of(shape), entries = batches > 0 ? values.size(0) / batches : 0;
  const int64_t lines = grid[grid.size() - 2].expect_int();
  const bool fits = greater(entries, grid.back().expect_int()) <= INT32_MAX;
  const auto dtype = fits ? format.index_dtype : at::kLong;
  shape.push_back(entries);
  const Tensor line = parts.pattern.indices[-2].contiguous().view_symint(shape);
  const Tensor plain = parts.pattern.indices[-1].to(dtype, false, /*copy=*/true).view_symint(shape);
  values = values.unflatten_symint(0, shape);
  shape.back() = lines + 1;
  const Tensor bounds = at::arange(lines + 1, line.options()).expand_symint(shape).contiguous();
  return at::_sparse_compressed_tensor_unsafe(at::searchsorted(line, bounds).to(dtype), plain, values, format.size,
                                              options);
}

Tensor coordinates(const Pattern& pattern) {
  if (!pattern.compressed) return checked_copy(pattern).indices;
  return at::cat({flat_positions(pattern, {pattern.size[0], 1}).unsqueeze(0), pattern.indices.unsqueeze(0)});
}

Parts broadcast(const Parts& parts, at::IntArrayRef size) {
  const Format format = parts.format.resized(size);
  const Shape grid = format.grid();
  if (grid == parts.pattern.size) return {format, checked_copy(parts.pattern), parts.values, parts.coalesced};

  const int64_t dims = grid.size(), added = dims - parts.pattern.dims();
  Shape repeats = grid;
  for (int64_t d = added; d < dims; ++d) {
    if (grid[d] == parts.pattern.size[d - added]) repeats[d] = 1;
  }
  const auto [repeated, indices] = repeat_columns(coordinates(parts.pattern), repeats);
  indices.narrow(0, added, dims - added).add_(repeated);
  const Tensor order = flat_positions({std::nullopt, indices, grid}, grid).argsort(/*stable=*/true, 0);
  const Tensor source = order.div(greater(product_of(repeats), 1), "trunc");
  return {format,
          {std::nullopt, indices.index_select(1, order), grid},
          parts.values.index_select(0, source),
          parts.coalesced};
}

Elements split_entries(const Parts& parts, int64_t dims, int64_t sparse_dims) {
  const Format& format = parts.format;
  const int64_t added = dims - format.size.size(), own = format.sparse_dims, blocked = format.block.size();
  const int64_t split = blocked + sparse_dims - added - own;
  const Tensor grid_indices = coordinates(parts.pattern);
  if (format.by_columns()) swap_last_rows(grid_indices, own);
  const auto [outer, inner] = repeat_columns(grid_indices, parts.values.sym_sizes().slice(1, split));
  for (int64_t d = 0; d < blocked; ++d) outer[own - 2 + d].mul_(format.block[d]).add_(inner[d]);
  Shape size(added, 1);
  size.append(format.size.begin(), format.size.begin() + (sparse_dims - added));
  const Tensor indices = at::cat({outer.new_zeros({added, outer.size(1)}), outer, inner.slice(0, blocked)});
  return {{std::nullopt, indices, size}, parts.values.flatten(0, split)};
}

Parts group_elements(const Elements& elements, const Format& format, const std::optional<Pattern>& kept) {
  const int64_t own = format.sparse_dims, blocked = format.block.size();
  const Tensor outer = elements.pattern.indices.slice(0, 0, own).clone();
  const Tensor inner = at::cat({outer.slice(0, own - blocked), elements.pattern.indices.slice(0, own)});
  for (int64_t d = 0; d < blocked; ++d) {
    outer[own - 2 + d].div_(format.block[d], "trunc");
    inner[d].remainder_(format.block[d]);
  }
  if (format.by_columns()) swap_last_rows(outer, own);

  const Shape grid = format.grid(), entry_shape = format.entry_shape();
  const Tensor keys = flat_positions({std::nullopt, outer, grid}, grid);
  const Tensor entry_keys =
      kept ? flat_positions(*kept, grid) : std::get<0>(at::unique_consecutive(std::get<0>(keys.sort())));
  TORCH_CHECK(!kept || entry_keys.numel() < 2 || entry_keys.diff().gt(0).all().item<bool>(), kSparseMul,
              ": the indices within each row of a compressed tensor must be sorted and distinct.");
  Shape shape{entry_keys.size(0)};
  shape.append(entry_shape);
  const Shape slots(shape.begin(), shape.begin() + 1 + inner.size(0));
  const Tensor places = at::cat({at::searchsorted(entry_keys, keys).unsqueeze(0), inner});
  const Tensor values = elements.values.new_zeros_symint(shape_of({product_of(slots)}, elements.values, 1))
                            .index_put_({flat_positions({std::nullopt, places, slots}, slots)}, elements.values);
  return {format, kept ? *kept : Pattern{std::nullopt, unravel(entry_keys, grid), grid}, values.view_symint(shape),
          true};
}

}  // namespace ragged
