// How the kernel of along.h shares a batch among threads and blocks, worked out from the shapes alone.
#pragma once

#include <algorithm>

#include "cuda/launch.h"

namespace ragged::RAGGED_GRID::along {

constexpr int kThreads = 512;
constexpr int kThreadBits = 9;
constexpr int kWarpBits = 5;
constexpr int kWarps = kThreads / kWarp;

// Sizes that are powers of two are given by their logarithms.
struct Layout {
  int lane_bits;  // the threads that lie across a strip
  int team_bits;
  int64_t strips;
  int64_t team_rows;  // the longest item that a team takes
  int64_t tile_rows;  // the longest that a block takes
  int64_t tile_blocks;
};

// `packet_bytes` is what a thread reads of a row, and `packets` is how many of those a row has.
inline Layout layout_for(const Offsets& offsets, int64_t packets, int64_t packet_bytes, int rows_at_once) {
  constexpr int64_t kCachedBytes = 96 << 10;  // a block's strip should be cached still when it is read again
  constexpr int64_t kLineBytes = 128;
  constexpr int64_t kLeastTileBytes = 128 << 10;
  constexpr int64_t kTiles = 512;  // enough to fill a GPU, and few enough for each block to join them all
  constexpr int64_t kUsualRuns = 2, kMostRuns = 8;  // of `rows_at_once`, for a thread
  const int64_t mean = greater(offsets.total / offsets.items, 1);
  const int64_t widest = greater(kCachedBytes / (mean * packet_bytes), kLineBytes / packet_bytes);
  Layout layout{};
  layout.lane_bits = std::min({bits_for(packets), bits_for(widest + 1) - 1, kWarpBits});
  layout.team_bits = std::min(layout.lane_bits + bits_for(mean / (kUsualRuns * rows_at_once)), kThreadBits);
  layout.strips = divide_up(packets, 1 << layout.lane_bits);
  const int64_t tile_bytes = greater(kLeastTileBytes, offsets.total * packets * packet_bytes / kTiles);
  layout.tile_rows = tile_bytes / (packet_bytes << layout.lane_bits);
  const int64_t team_rows = kMostRuns * rows_at_once << (layout.team_bits - layout.lane_bits);
  layout.team_rows = layout.team_bits == kThreadBits ? layout.tile_rows : lesser(team_rows, layout.tile_rows);
  layout.tile_blocks =
      offsets.total > layout.tile_rows ? divide_up(offsets.total, layout.tile_rows) * layout.strips : 0;
  return layout;
}

}  // namespace ragged::RAGGED_GRID::along
