// Cuts items of any sizes into equal tiles, which are a dense batch for torch's convolution and pooling kernels.
//
// A tile is a block of windows of one item, with the rows that those windows read. So no window sees two items.
#pragma once

#include <array>

#include "core/checks.h"

namespace ragged {

// With fewer than three dims, the first ones have size 1.
using Triple = std::array<int64_t, 3>;

// Window p on a dim reads the places p * stride - padding + tap * dilation. Those outside the item hold a constant.
struct Window {
  Window(const char* op, at::IntArrayRef size, at::IntArrayRef stride, at::IntArrayRef padding,
         at::IntArrayRef dilation);

  int64_t rank;
  Triple size, stride, padding, dilation;
};

// The items of a tensor of shape (rows, channels). Their sizes are on the host.
struct Planes {
  Planes(const char* op, const char* name, const Tensor& table, int64_t rank, std::optional<int64_t> total);

  int64_t total() const { return starts.back(); }

  std::vector<Triple> sizes;
  std::vector<int64_t> starts;
};

// What one window costs, which decides the size of the tiles.
struct WindowWork {
  int64_t in_channels, out_channels;
  int64_t products;      // multiplications or comparisons
  int64_t weight_bytes;  // which the dense kernel reads anew for each chunk
  bool is_matrix_product;
};

// Tiles that go to the dense kernel together, few enough to stay in the cache. Those past the last tile are filler.
struct Chunk {
  int64_t first, count;
};

// The rows that windows read, or those that they give.
enum class TileSide { kRead, kWritten };

class Tiles {
 public:
  Tiles(const char* op, Planes read, Planes written, const Window& window, const WindowWork& work, const Tensor& like);

  std::vector<Chunk> chunks() const;
  int64_t rows(TileSide side) const { return grid(side).planes.total(); }
  bool are_single_windows() const { return windows_ == Triple{1, 1, 1}; }

  // Of shape (tiles, channels, *places), with the channels last in memory. `rows` is contiguous.
  Tensor cut(TileSide side, const Chunk& chunk, const Tensor& rows, double fill) const;
  // The rows for `add`, which is the adjoint of cutting the rows that are read. They are float or double.
  Tensor sums(int64_t channels, const at::TensorOptions& options, const std::optional<Tensor>& start) const;
  void add(const Chunk& chunk, const Tensor& tiles, const Tensor& rows) const;
  // The rows for `paste`, which copies the windows' results to them.
  Tensor results(int64_t channels, const at::TensorOptions& options) const;
  void paste(const Chunk& chunk, const Tensor& tiles, const Tensor& rows) const;

  // For the dense kernel, which has two dims or three and no padding.
  std::vector<int64_t> size() const { return dense_dims(window_.size); }
  std::vector<int64_t> stride() const { return dense_dims(stride_); }
  std::vector<int64_t> dilation() const { return dense_dims(dilation_); }
  Tensor empty(TileSide side, const Chunk& chunk, int64_t channels, const at::TensorOptions& options) const;

 private:
  // Place i of tile t on a dim is the item's place t * advance - shift + i * step.
  struct Grid {
    Planes planes;
    Triple extent, advance, shift, step;
  };

  const Grid& grid(TileSide side) const { return side == TileSide::kRead ? read_ : written_; }
  std::vector<int64_t> dense_dims(const Triple& all) const { return {all.begin() + (window_.rank < 3), all.end()}; }
  void lay_out(const Triple& windows);
  double cost(const WindowWork& work) const;
  Triple tiles_of(int64_t item) const;
  int64_t item_of(int64_t tile) const;
  int64_t lowest_row(int64_t tile) const;
  template <class Visit>
  void for_each_line(const Grid& grid, int64_t first, int64_t last, const Visit& visit) const;
  Tensor row_numbers(const Grid& grid, const Chunk& chunk, at::Device device) const;

  const char* op_;
  Window window_;
  Grid read_, written_;
  Triple windows_, stride_, dilation_;
  std::vector<int64_t> firsts_;  // each item's first tile, and the number of all
  int64_t chunk_;
};

}  // namespace ragged
