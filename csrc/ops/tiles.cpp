#include "ops/tiles.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "core/host_copy.h"
#include "cpu/kernels.h"
#include "ops/items.h"

namespace ragged {
namespace {

constexpr int64_t kMostWindows = 1024;  // in a tile
constexpr int64_t kGrain = 32768;       // elements that are worth a thread
constexpr int64_t kChunkBytesPerThread = 1 << 20, kChunkBytesOnDevice = 256 << 20;

int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

int64_t volume(const Triple& sizes) {
  return sizes[0] * sizes[1] * sizes[2];
}

Triple checked_triple(const char* op, const char* name, at::IntArrayRef given, size_t rank, int64_t least) {
  const auto fits = [&](int64_t n) { return n >= least && n <= INT32_MAX; };
  TORCH_CHECK_VALUE(given.size() == rank && std::all_of(given.begin(), given.end(), fits), op, ": ", name, " must be ",
                    rank, " numbers from ", least, " to 2^31 - 1, but is ", given, ".");
  Triple result{least, least, least};
  std::copy(given.begin(), given.end(), result.end() - rank);
  return result;
}

// One line of a tile, along the last dim. Its places [begin, end) are the rows from `row` on, `step` apart.
struct Line {
  int64_t place, begin, end, row;
};

// A number of -1 adds zeros, to rows that differ so that a GPU's threads do not queue for one.
void add_rows(const Tensor& numbers, const Tensor& places, const Tensor& rows) {
  const Tensor outside = numbers.lt(0),
               any_row = at::arange(numbers.size(0), numbers.options()).remainder(rows.size(0));
  rows.index_add_(0, any_row.where(outside, numbers), places.masked_fill(outside.unsqueeze(1), 0));
}

}  // namespace

Window::Window(const char* op, at::IntArrayRef sizes, at::IntArrayRef strides, at::IntArrayRef paddings,
               at::IntArrayRef dilations)
    : rank(sizes.size()) {
  TORCH_CHECK_VALUE(rank >= 1 && rank <= 3, op, ": a window has 1 to 3 dims, but its size is ", sizes, ".");
  size = checked_triple(op, "the window's size", sizes, rank, 1);
  stride = checked_triple(op, "stride", strides, rank, 1);
  padding = checked_triple(op, "padding", paddings, rank, 0);
  dilation = checked_triple(op, "dilation", dilations, rank, 1);
  TORCH_CHECK_VALUE(checked_product(op, sizes) <= INT32_MAX, op, ": a window of size ", sizes, " is too large.");
}

Planes::Planes(const char* op, const char* name, const Tensor& table, int64_t rank, std::optional<int64_t> total) {
  check_plain(op, name, table, 0);
  check_index_dtype(op, name, table);
  TORCH_CHECK(table.dim() == 2 && table.size(1) == rank, op, ": ", name, " must have a row for each item and ", rank,
              " columns, but has shape ", table.sizes(), ".");
  const Tensor host = read_on_host(op, table).to(at::kLong);
  const int64_t* given = host.const_data_ptr<int64_t>();
  starts = {0};
  for (int64_t item = 0; item < host.size(0); ++item) {
    const at::IntArrayRef own(given + item * rank, rank);
    const auto fits = [](int64_t n) { return n >= 0 && n <= int64_t{1} << 40; };
    TORCH_CHECK_VALUE(std::all_of(own.begin(), own.end(), fits), op, ": ", name, " must be from 0 to 2^40, but item ",
                      item, " has ", own, ".");
    sizes.push_back({1, 1, 1});
    std::copy(own.begin(), own.end(), sizes.back().end() - rank);
    starts.push_back(checked_sum(op, starts.back(), checked_product(op, own)).expect_int());
  }
  TORCH_CHECK(total.value_or(starts.back()) == starts.back(), op, ": ", name, " describes ", starts.back(),
              " rows, but there are ", *total, ".");
}

Tiles::Tiles(const char* op, Planes read, Planes written, const Window& window, const WindowWork& work,
             const Tensor& like)
    : op_(op), window_(window), read_{std::move(read)}, written_{std::move(written)} {
  const auto& counts = written_.planes.sizes;
  TORCH_CHECK(read_.planes.sizes.size() == counts.size(), op, ": the two tables of sizes have ",
              read_.planes.sizes.size(), " and ", counts.size(), " items.");
  Triple longest{1, 1, 1};
  for (size_t item = 0; item < counts.size(); ++item) {
    for (int d = 0; d < 3; ++d) {
      TORCH_CHECK_VALUE(counts[item][d] <= (int64_t{1} << 60) / window.stride[d], op, ": item ", item, " has ",
                        counts[item][d], " windows, which is too many for a stride of ", window.stride[d], ".");
      longest[d] = greater(longest[d], counts[item][d]);
    }
  }
  // Small tiles copy the rows that they share several times. Large ones compute past the edges of small items.
  Triple best{1, 1, 1};
  double lowest = INFINITY;
  for (int64_t side = 1; side <= kMostWindows; side *= 2) {
    Triple windows;
    for (int d = 0; d < 3; ++d) windows[d] = ceil_div(longest[d], ceil_div(longest[d], side));
    if (volume(windows) > kMostWindows || (side > 1 && windows == windows_)) break;
    lay_out(windows);
    if (const double own = cost(work); own < lowest) lowest = own, best = windows;
  }
  lay_out(best);
  const int64_t bytes =
      checked_product(op, {checked_product(op, read_.extent), work.in_channels, like.element_size()}) +
      checked_product(op, {volume(best), work.out_channels, like.element_size()});
  const int64_t budget = like.is_cpu() ? kChunkBytesPerThread * at::get_num_threads() : kChunkBytesOnDevice;
  chunk_ = greater(greater(budget, 16 * work.weight_bytes) / greater(bytes, 1), 1);
}

void Tiles::lay_out(const Triple& windows) {
  windows_ = written_.extent = written_.advance = windows;
  written_.shift = {0, 0, 0}, written_.step = {1, 1, 1}, read_.shift = window_.padding;
  for (int d = 0; d < 3; ++d) {
    // A tile leaves out the places that no window reads.
    const int64_t stride = windows[d] > 1 ? window_.stride[d] : 0, size = window_.size[d];
    const int64_t dilation = size > 1 ? window_.dilation[d] : 0, step = greater(std::gcd(stride, dilation), 1);
    stride_[d] = greater(stride / step, 1), dilation_[d] = greater(dilation / step, 1);
    read_.extent[d] = (windows[d] - 1) * stride_[d] + (size - 1) * dilation_[d] + 1;
    read_.advance[d] = windows[d] * window_.stride[d], read_.step[d] = step;
  }
  firsts_ = {0};
  for (size_t item = 0; item < written_.planes.sizes.size(); ++item) {
    firsts_.push_back(firsts_.back() + volume(tiles_of(item)));
  }
}

// In the time of a multiplication within a large matrix product.
double Tiles::cost(const WindowWork& work) const {
  constexpr double kCopy = 24, kLine = 500, kShortLine = 3;
  const double lines = 1.0 * read_.extent[0] * read_.extent[1], windows = volume(windows_);
  const double copies = lines * read_.extent[2] * work.in_channels + windows * work.out_channels;
  // The dense kernels work along the last dim. Single windows become one long line of a matrix product.
  const double slowdown = are_single_windows() && work.is_matrix_product ? 1 : 1 + kShortLine / windows_[2];
  return firsts_.back() * (kCopy * copies + kLine * lines + windows * work.products * slowdown);
}

std::vector<Chunk> Tiles::chunks() const {
  std::vector<Chunk> all;
  for (int64_t first = 0; first < firsts_.back(); first += chunk_) {
    // oneDNN and cuDNN prepare a kernel for each new shape, so the last chunk has one of a few sizes.
    const int64_t left = firsts_.back() - first, unit = int64_t{1} << greater(std::ilogb(left) - 4, 0);
    all.push_back({first, lesser(chunk_, ceil_div(left, unit) * unit)});
  }
  return all;
}

Triple Tiles::tiles_of(int64_t item) const {
  const Triple& counts = written_.planes.sizes[item];
  return {ceil_div(counts[0], windows_[0]), ceil_div(counts[1], windows_[1]), ceil_div(counts[2], windows_[2])};
}

int64_t Tiles::item_of(int64_t tile) const {
  return std::upper_bound(firsts_.begin(), firsts_.end(), tile) - firsts_.begin() - 1;
}

// No later tile reads a row before this one.
int64_t Tiles::lowest_row(int64_t tile) const {
  if (tile >= firsts_.back()) return read_.planes.total();
  const int64_t item = item_of(tile), d = 3 - window_.rank, rows = volume(read_.planes.sizes[item]);
  const int64_t band = (tile - firsts_[item]) / (volume(tiles_of(item)) / tiles_of(item)[d]);
  const int64_t size = read_.planes.sizes[item][d], place = clamp(band * read_.advance[d] - read_.shift[d], 0, size);
  return read_.planes.starts[item] + (rows == 0 ? 0 : place * (rows / size));
}

// Of the tiles [first, last). A line's `place` counts from the start of the tile `first`.
template <class Visit>
void Tiles::for_each_line(const Grid& grid, int64_t first, int64_t last, const Visit& visit) const {
  const int64_t depth = grid.extent[0], height = grid.extent[1], width = grid.extent[2];
  int64_t place = 0;
  for (int64_t tile = first, item = item_of(first); tile < last; ++item) {
    const Triple counts = tiles_of(item), size = grid.planes.sizes[item];
    if (tile == firsts_[item + 1]) continue;
    const int64_t own = tile - firsts_[item];
    Triple at{own / counts[2] / counts[1], own / counts[2] % counts[1], own % counts[2]};
    for (; tile < lesser(last, firsts_[item + 1]); ++tile) {
      const int64_t left = at[2] * grid.advance[2] - grid.shift[2], step = grid.step[2];
      const auto before = [&](int64_t n) { return clamp(step == 1 ? n : ceil_div(n, step), 0, width); };
      const int64_t begin = before(-left), end = greater(before(size[2] - left), begin);
      for (int64_t i = 0, z = at[0] * grid.advance[0] - grid.shift[0]; i < depth; ++i, z += grid.step[0]) {
        for (int64_t j = 0, y = at[1] * grid.advance[1] - grid.shift[1]; j < height; ++j, y += grid.step[1]) {
          if (within(z, size[0]) && within(y, size[1]) && begin < end) {
            visit(
                Line{place, begin, end, grid.planes.starts[item] + (z * size[1] + y) * size[2] + left + begin * step});
          } else {
            visit(Line{place, 0, 0, 0});
          }
          place += width;
        }
      }
      for (int d = 2; d >= 0 && ++at[d] == counts[d]; --d) at[d] = 0;
    }
  }
}

// The same walk for a GPU: the row of each place of each tile, or -1 outside the item.
Tensor Tiles::row_numbers(const Grid& grid, const Chunk& chunk, at::Device device) const {
  const int64_t first = item_of(chunk.first),
                items = item_of(lesser(chunk.first + chunk.count, firsts_.back()) - 1) + 1;
  const Tensor staged = staging_table(8 * (items - first), device);
  for (int64_t item = first, *out = staged.mutable_data_ptr<int64_t>(); item < items; ++item) {
    *out++ = firsts_[item], *out++ = grid.planes.starts[item];
    for (int d = 0; d < 3; ++d) *out++ = greater(tiles_of(item)[d], 1), *out++ = grid.planes.sizes[item][d];
  }
  const Tensor table = upload(staged, device).view({-1, 8});
  const Tensor tiles = at::arange(chunk.first, chunk.first + chunk.count, table.options());
  const Tensor item = at::searchsorted(table.select(1, 0).contiguous(), tiles, false, /*right=*/true) - 1;
  const std::vector<Tensor> own = table.index_select(0, item).view({-1, 1, 1, 1, 8}).unbind(4);
  Tensor rest = tiles.view({-1, 1, 1, 1}) - own[0], row = own[1], stride = row.new_ones({});
  Tensor inside = tiles.view({-1, 1, 1, 1}) < firsts_.back();
  for (int d = 2; d >= 0; --d) {
    const Tensor &count = own[2 + 2 * d], &size = own[3 + 2 * d];
    std::vector<int64_t> shape(4, 1);
    shape[1 + d] = grid.extent[d];
    const Tensor place = rest.remainder(count) * grid.advance[d] - grid.shift[d] +
                         at::arange(grid.extent[d], table.options()).view(shape) * grid.step[d];
    row = row + place * stride, inside = inside & (place >= 0) & (place < size);
    rest = rest.div(count, "floor"), stride = stride * size;
  }
  return row.masked_fill(inside.logical_not(), -1).flatten();
}

Tensor Tiles::empty(TileSide side, const Chunk& chunk, int64_t channels, const at::TensorOptions& options) const {
  Shape shape{chunk.count};
  for (const int64_t extent : dense_dims(grid(side).extent)) shape.emplace_back(extent);
  shape.emplace_back(channels);
  return allocate(op_, shape, options).movedim(-1, 1);
}

Tensor Tiles::cut(TileSide side, const Chunk& chunk, const Tensor& rows, double fill) const {
  const Grid& own = grid(side);
  const int64_t channels = rows.size(1), places = volume(own.extent), width = own.extent[2];
  const Tensor tiles = empty(side, chunk, channels, rows.options());
  const Tensor flat = tiles.movedim(1, -1).view({chunk.count * places, channels});
  if (rows.numel() == 0) return tiles.fill_(fill);
  if (!checks_on_host(rows.device())) {
    const Tensor numbers = row_numbers(own, chunk, rows.device());
    flat.copy_(rows.index_select(0, numbers.clamp_min(0))).masked_fill_(numbers.lt(0).unsqueeze(1), fill);
    return tiles;
  }
  const int64_t real = lesser(chunk.count, firsts_.back() - chunk.first);
  flat.slice(0, real * places).fill_(fill);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, rows.scalar_type(), "cut", [&] {
    const scalar_t *source = rows.const_data_ptr<scalar_t>(), filler = fill;
    cpu::in_parallel(real, ceil_div(kGrain, places * channels), [&](int64_t first, int64_t last) {
      scalar_t* const start = flat.mutable_data_ptr<scalar_t>() + first * places * channels;
      for_each_line(own, chunk.first + first, chunk.first + last, [&](const Line& line) {
        scalar_t* out = std::fill_n(start + line.place * channels, line.begin * channels, filler);
        const int64_t run = own.step[2] == 1 ? line.end - line.begin : 1;
        for (int64_t i = 0; i < line.end - line.begin; i += run) {
          out = std::copy_n(source + (line.row + i * own.step[2]) * channels, run * channels, out);
        }
        std::fill_n(out, (width - line.end) * channels, filler);
      });
    });
  });
  return tiles;
}

Tensor Tiles::results(int64_t channels, const at::TensorOptions& options) const {
  const Tensor all = allocate(op_, {written_.planes.total(), channels}, options);
  return checks_on_host(options.device()) ? all : all.zero_();
}

void Tiles::paste(const Chunk& chunk, const Tensor& tiles, const Tensor& rows) const {
  if (rows.numel() == 0) return;
  const int64_t places = volume(windows_), real = lesser(chunk.count, firsts_.back() - chunk.first);
  const Tensor flat = tiles.movedim(1, -1).contiguous().view({-1, rows.size(1)});
  if (!checks_on_host(rows.device())) return add_rows(row_numbers(written_, chunk, rows.device()), flat, rows);
  const int64_t bytes = rows.size(1) * rows.element_size();
  char* const out = static_cast<char*>(rows.mutable_data_ptr());
  cpu::in_parallel(real, ceil_div(kGrain, places * rows.size(1)), [&](int64_t first, int64_t last) {
    const char* start = static_cast<const char*>(flat.const_data_ptr()) + first * places * bytes;
    for_each_line(written_, chunk.first + first, chunk.first + last, [&](const Line& line) {
      std::memcpy(out + line.row * bytes, start + line.place * bytes, line.end * bytes);
    });
  });
}

Tensor Tiles::sums(int64_t channels, const at::TensorOptions& options, const std::optional<Tensor>& start) const {
  const auto wide = at::toOpMathType(options.dtype().toScalarType());
  const Tensor all = allocate(op_, {read_.planes.total(), channels}, options.dtype(wide));
  return start ? all.copy_(*start) : all.zero_();
}

void Tiles::add(const Chunk& chunk, const Tensor& tiles, const Tensor& rows) const {
  if (rows.numel() == 0) return;
  const int64_t channels = rows.size(1), last = lesser(chunk.first + chunk.count, firsts_.back());
  const Tensor flat = dense_as(tiles.movedim(1, -1), rows.scalar_type()).view({-1, channels});
  if (!checks_on_host(rows.device())) return add_rows(row_numbers(read_, chunk, rows.device()), flat, rows);
  AT_DISPATCH_FLOATING_TYPES(rows.scalar_type(), "add", [&] {
    const scalar_t* const source = flat.const_data_ptr<scalar_t>();
    scalar_t* const out = rows.mutable_data_ptr<scalar_t>();
    const int64_t grain = ceil_div(kGrain, volume(read_.extent) * channels), step = read_.step[2];
    // Tiles overlap, so each thread has its own rows, and takes from all tiles what falls on them.
    cpu::in_parallel(last - chunk.first, grain, [&](int64_t begin, int64_t end) {
      const int64_t low = lowest_row(chunk.first + begin);
      const int64_t high = chunk.first + end == last ? rows.size(0) : lowest_row(chunk.first + end);
      for_each_line(read_, chunk.first, last, [&](const Line& line) {
        const int64_t count = line.end - line.begin, run = step == 1 ? count : 1;
        for (int64_t i = 0, row = line.row; i < count && row < high; i += run, row += step) {
          const scalar_t* from = source + (line.place + line.begin + i) * channels;
          scalar_t* __restrict to = out + row * channels;
          const int64_t stop = lesser(run, high - row) * channels;
          for (int64_t k = greater(low - row, 0) * channels; k < stop; ++k) to[k] += from[k];
        }
      });
    });
  });
}

}  // namespace ragged
