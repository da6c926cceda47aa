// The one kernel for work along the rows of each item: it folds each column of an item into a state, and then writes a
// result for the item or for each row. An operation (see Along) supplies the arithmetic.
//
// Columns are cut into strips, and a team of threads takes one strip of one item. A team's size suits the mean length.
// An item that is too long for its team goes to the whole block. One that is too long for a block is cut at every
// multiple of `tile_rows`: a block folds each tile, and a second launch joins their states and writes. All this follows
// from the shapes, so nothing waits for the host. Nothing is atomic, so results repeat bit for bit.
#pragma once

#include "cuda/layout.h"
#include "cuda/states.h"

namespace ragged::RAGGED_GRID {

// One column of one item.
struct Column {
  int64_t item;
  int64_t number;
  int64_t first_row;
  int64_t length;
  int64_t place;  // in a tensor with one row for each item
};

enum class Writes { kItems, kRows, kRunningSums };

// The base of an operation, which computes in A. It has
//   add(state, x, y, row)    the state with one more row; x is from `first` and y from `second`
//   finish(state, column)    with kItems, stores the result; with kRows, gives a summary for
//   map(summary, x, y)       the result for a row
template <class Wide, class Folded, Writes kWhat, int kReads = 1>
struct Along {
  using A = Wide;
  using State = Folded;
  static constexpr Writes kWrites = kWhat;
  static constexpr int kInputs = kReads;
  // Whether four columns of it need more than 64 registers.
  static constexpr bool kIsHeavy = kWhat == Writes::kRunningSums;

  Elements first;
  Elements second;
  Elements out;

  RAGGED_DEVICE State start(const Column&) const { return State::none(); }
  template <class S>
  RAGGED_DEVICE S add(const S& state, A x, A, int64_t) const {
    return state + S::of(x);
  }
};

namespace along {

enum class Stage { kWhole, kFoldTile, kJoinTiles };

// The rows [begin, end) of one strip of an item, for a team.
struct Task {
  bool live;
  int team_bits;
  int64_t item, strip, begin, end;
};

// A thread's part of a task. Each warp has a run of rows, and its lanes take them in turns.
struct Share {
  bool live;
  int row_lane_bits;
  int row_lane;
  int64_t column, item_begin, length;
  int64_t begin, end;  // the warp's rows, counted within the item
};

// A thread reads kColumns neighbouring columns at once.
template <class Op, int kColumns>
struct Kernel {
  using A = typename Op::A;
  using State = typename Op::State;
  using States = Array<State, kColumns>;
  // One block to a multiprocessor has twice the registers, and makes up for the other with twice the loads in flight.
  static constexpr int kResidentBlocks = sizeof(A) > 4 || (kColumns > 1 && Op::kIsHeavy) ? 1 : 2;
  static constexpr int kRows = std::min<int>(128 / (kResidentBlocks * sizeof(A) * kColumns * Op::kInputs), 8);
  using Values = Array<Array<A, kColumns>, kRows>;
  static constexpr bool kScans = Op::kWrites == Writes::kRunningSums;
  static constexpr int kThreads = along::kThreads;

  struct Shared {
    States of_warps[kWarps][kWarp];
    uint32_t left_over[kWarps];
  };

  Op op;
  Offsets offsets;
  Limits limits;
  int64_t width;
  bool reverse;
  Layout layout;
  bool joins_tiles;
  States* of_tiles;

  RAGGED_DEVICE int lane() const { return thread_index() & ((1 << layout.lane_bits) - 1); }

  RAGGED_DEVICE Share share_of(const Task& task) const {
    const int in_team = thread_index() & ((1 << task.team_bits) - 1);
    const int warp_bits = task.team_bits > kWarpBits ? task.team_bits - kWarpBits : 0;
    Share share{};
    share.row_lane_bits = task.team_bits - warp_bits - layout.lane_bits;
    share.row_lane = in_team % kWarp >> layout.lane_bits;
    share.column = ((task.strip << layout.lane_bits) + lane()) * kColumns;
    share.live = task.live && share.column < width;
    if (!share.live) return share;
    share.item_begin = offsets[task.item], share.length = offsets.length(task.item);
    const int bits = warp_bits + share.row_lane_bits;
    const int64_t rows = (task.end - task.begin + (1 << bits) - 1) >> bits << share.row_lane_bits;
    share.begin = task.begin + in_team / kWarp * rows;
    share.end = lesser(share.begin + rows, task.end);
    return share;
  }

  RAGGED_DEVICE Column column_of(const Task& task, const Share& share, int c) const {
    return {task.item, share.column + c, share.item_begin, share.length, task.item * width + share.column + c};
  }

  // Up to kRows of a thread's rows, from `row` on.
  struct Run {
    int64_t place, step;
    int count;
  };

  RAGGED_DEVICE Run run_at(const Share& share, int64_t row) const {
    const bool back = kScans && reverse;
    const int64_t left = (share.end - row + (1 << share.row_lane_bits) - 1) >> share.row_lane_bits;
    return {(share.item_begin + (back ? share.length - 1 - row : row)) * width + share.column,
            (back ? -width : width) * (1 << share.row_lane_bits), static_cast<int>(clamp(left, 0, kRows))};
  }

  RAGGED_DEVICE void read(const Run& run, Values& x, Values& y) const {
    op.first.read(run.place, run.step, run.count, x);
    if constexpr (Op::kInputs == 2) op.second.read(run.place, run.step, run.count, y);
  }

  RAGGED_DEVICE static States none() {
    States states;
    RAGGED_UNROLL
    for (int c = 0; c < kColumns; ++c) states[c] = State::none();
    return states;
  }

  RAGGED_DEVICE static void join(States& states, const States& others) {
    RAGGED_UNROLL
    for (int c = 0; c < kColumns; ++c) states[c] = states[c] + others[c];
  }

  RAGGED_DEVICE States fold_rows(const Task& task, const Share& share) const {
    States states = none();
    if (share.begin >= share.end) return states;
    RAGGED_UNROLL
    for (int c = 0; c < kColumns; ++c) states[c] = op.start(column_of(task, share, c));
    for (int64_t row = share.begin + share.row_lane; row < share.end; row += kRows << share.row_lane_bits) {
      const Run run = run_at(share, row);
      Values x, y{};
      read(run, x, y);
      RAGGED_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (r >= run.count) break;
        RAGGED_UNROLL
        for (int c = 0; c < kColumns; ++c)
          states[c] = op.add(states[c], x[r][c], y[r][c], row + (r << share.row_lane_bits));
      }
    }
    return states;
  }

  // A tile touches two long items at most: the one that holds its first row, and one that starts within it.
  RAGGED_DEVICE States& state_of_tile(int64_t tile, const Task& task, const Share& share) const {
    const int64_t slot = 2 * tile + (share.item_begin > tile * layout.tile_rows);
    return of_tiles[((slot * layout.strips + task.strip) << layout.lane_bits) + lane()];
  }

  // The states of the item's tiles that hold its rows before `end`.
  RAGGED_DEVICE States fold_tiles(const Task& task, const Share& share, int64_t end) const {
    States states = none();
    if (!share.live || end == 0) return states;
    for (int64_t tile = share.item_begin / layout.tile_rows + (thread_index() >> layout.lane_bits);
         tile * layout.tile_rows < share.item_begin + end; tile += kThreads >> layout.lane_bits) {
      join(states, state_of_tile(tile, task, share));
    }
    return states;
  }

  // Gives each thread the state of its whole team, or that of the warps before its own. All of the block must call it.
  RAGGED_DEVICE States combine(States states, const Task& task, const Share& share, bool of_earlier_warps,
                               Shared& shared) const {
    for (int bit = 0; bit < share.row_lane_bits; ++bit)
      join(states, shuffle(states, thread_index() ^ (1 << (layout.lane_bits + bit))));
    if (task.team_bits <= kWarpBits) return states;
    const int team = 1 << task.team_bits, in_team = thread_index() & (team - 1), warp = thread_index() / kWarp;
    sync_warp();  // its other lanes may still be reading their slots for the last task
    if (share.row_lane == 0) shared.of_warps[warp][lane()] = states;
    sync_block();
    const int first = (thread_index() - in_team) / kWarp, end = first + team / kWarp;
    for (int i = in_team; i < kColumns << layout.lane_bits; i += team) {
      State total = State::none();
      for (int other = first; other < end; ++other) {
        State& slot = shared.of_warps[other][i / kColumns][i % kColumns];
        const State before = total;
        total = total + slot;
        if (of_earlier_warps) slot = before;
      }
      // A warp reads only its own slots, so it may go on to the next task while others still read theirs.
      for (int other = first; other < end && !of_earlier_warps; ++other)
        shared.of_warps[other][i / kColumns][i % kColumns] = total;
    }
    sync_block();
    return shared.of_warps[warp][lane()];
  }

  // Last rows first, since those are the likeliest to be cached still.
  RAGGED_DEVICE void write_rows(const States& states, const Task& task, const Share& share) const {
    const int64_t first = share.begin + share.row_lane, step = kRows << share.row_lane_bits;
    if (first >= share.end) return;
    Array<typename Op::Summary, kColumns> summaries;
    RAGGED_UNROLL
    for (int c = 0; c < kColumns; ++c) summaries[c] = op.finish(states[c], column_of(task, share, c));
    for (int64_t row = first + ((share.end - 1 - first) & -step); row >= first; row -= step) {
      const Run run = run_at(share, row);
      Values x, y{};
      read(run, x, y);
      RAGGED_UNROLL
      for (int r = 0; r < kRows; ++r) {
        RAGGED_UNROLL
        for (int c = 0; c < kColumns; ++c) x[r][c] = op.map(summaries[c], x[r][c], y[r][c]);
      }
      op.out.write(run.place, run.step, run.count, x);
    }
  }

  // All of the warp must call it.
  RAGGED_DEVICE void write_running_sums(States carries, const Share& share) const {
    const int last_lane = thread_index() | (((1 << share.row_lane_bits) - 1) << layout.lane_bits);
    for (int64_t row = share.begin; ballot(row < share.end); row += kRows << share.row_lane_bits) {
      const Run run = run_at(share, row + share.row_lane);
      Values x;
      op.first.read(run.count ? run.place : 0, run.step, run.count, x);
      for (int gap = 1; gap < 1 << share.row_lane_bits; gap *= 2) {
        const Values earlier = shuffle(x, thread_index() % kWarp + kWarp - (gap << layout.lane_bits));
        RAGGED_UNROLL
        for (int i = 0; i < kRows * kColumns; ++i) {
          A& own = x[i / kColumns][i % kColumns];
          if (share.row_lane >= gap) own = plus(earlier[i / kColumns][i % kColumns], own);
        }
      }
      RAGGED_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto totals = share.row_lane_bits ? shuffle(x[r], last_lane) : x[r];
        RAGGED_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          x[r][c] = (carries[c] + State::of(x[r][c])).value();
          carries[c] = carries[c] + State::of(totals[c]);
        }
      }
      op.out.write(run.count ? run.place : 0, run.step, run.count, x);
    }
  }

  RAGGED_DEVICE void perform(const Task& task, Stage stage, Shared& shared) const {
    const Share share = share_of(task);
    const bool leads = share.live && (thread_index() & ((1 << task.team_bits) - 1)) >> layout.lane_bits == 0;
    States states = none();
    if constexpr (kScans) {
      if (task.team_bits > kWarpBits)
        states = combine(fold_rows(task, share), task, share, stage != Stage::kFoldTile, shared);
      if (stage == Stage::kJoinTiles)
        join(states, combine(fold_tiles(task, share, task.begin), task, share, false, shared));
    } else {
      states = stage == Stage::kJoinTiles ? fold_tiles(task, share, share.length) : fold_rows(task, share);
      states = combine(states, task, share, false, shared);
    }
    if (stage == Stage::kFoldTile) {
      if (leads) state_of_tile((share.item_begin + task.begin) / layout.tile_rows, task, share) = states;
    } else if constexpr (kScans) {
      write_running_sums(states, share);
    } else if constexpr (Op::kWrites == Writes::kRows) {
      write_rows(states, task, share);
    } else if (leads) {
      RAGGED_UNROLL
      for (int c = 0; c < kColumns; ++c) op.finish(states[c], column_of(task, share, c));
    }
  }

  // The item that holds `row`, with each thread of the block looking at one candidate in each step.
  RAGGED_DEVICE int64_t find_together(int64_t row) const {
    int64_t first = 0;
    for (int64_t count = offsets.items; count > 1;) {
      const int64_t step = (count + kThreads - 1) / kThreads, own = thread_index() * step;
      const int64_t skipped = greater(count_in_block(own < count && offsets.starts[first + own] <= row) - 1, 0) * step;
      first += skipped, count = lesser(step, count - skipped);
    }
    return first;
  }

  // The part of a long item in this block's tile: of the one that holds its first row, or else its last.
  RAGGED_DEVICE Task task_in_tile(bool at_end) const {
    const int64_t block = joins_tiles ? layout.tile_blocks - 1 - block_index() : block_index();
    const int64_t tile = block / layout.strips, begin = tile * layout.tile_rows;
    const int64_t end = lesser(begin + layout.tile_rows, offsets.total), item = find_together(at_end ? end - 1 : begin);
    const int64_t start = offsets[item], length = offsets.length(item);
    Task task{
        false, kThreadBits, item, block - tile * layout.strips, greater(begin - start, 0), lesser(end - start, length)};
    const bool has_work = !joins_tiles || Op::kWrites != Writes::kItems || task.begin == 0;
    task.live = length > layout.tile_rows && (start > begin) == at_end && task.begin < task.end && has_work;
    return task;
  }

  // The task of the team that `thread` is in. It is live if its item has at most `longest` rows.
  RAGGED_DEVICE Task task_of_team(int thread, int64_t longest) const {
    const int64_t team = ((block_index() - layout.tile_blocks) * kThreads + thread) >> layout.team_bits;
    const int64_t item = layout.strips == 1 ? team : team / layout.strips;
    const int64_t length = item < offsets.items ? offsets.length(item) : 0;
    return {item < offsets.items && length <= longest, layout.team_bits, item, team - item * layout.strips, 0, length};
  }

  // One loop over the block's tasks, so that `perform` is compiled once. Its branches are the same for all threads.
  RAGGED_DEVICE void operator()(Shared& shared) const {
    const bool on_tile = block_index() < layout.tile_blocks;
    const bool hands_over = !on_tile && layout.team_rows < layout.tile_rows;
    int next_warp = 0;
    uint32_t waiting = 0;  // the threads of the warp before it whose teams have left their task to the block
    for (int turn = 0;; ++turn) {
      Task task;
      if (on_tile) {
        if (turn == 2) break;
        task = task_in_tile(turn == 1);
        if (!task.live) continue;
      } else if (turn == 0) {
        task = task_of_team(thread_index(), layout.team_rows);
        if (hands_over) {
          const bool is_first = (thread_index() & ((1 << layout.team_bits) - 1)) == 0;
          const uint32_t left = ballot(is_first && task.end > layout.team_rows && task.end <= layout.tile_rows);
          if (thread_index() % kWarp == 0) shared.left_over[thread_index() / kWarp] = left;
          if (count_in_block(left != 0) == 0) next_warp = kWarps;
        }
      } else {
        while (hands_over && waiting == 0 && next_warp < kWarps) waiting = shared.left_over[next_warp++];
        if (waiting == 0) break;
        task = task_of_team((next_warp - 1) * kWarp + lowest_bit(waiting), layout.tile_rows);
        task.team_bits = kThreadBits;
        waiting &= waiting - 1;
      }
      perform(task, !on_tile ? Stage::kWhole : joins_tiles ? Stage::kJoinTiles : Stage::kFoldTile, shared);
    }
    if (joins_tiles) return;
    for (int64_t i = block_index() * kThreads + thread_index(); i <= offsets.items; i += block_count() * kThreads)
      check_item(offsets, i, limits);
  }
};

template <int kColumns, class Op>
void run(const Op& op, const Batch& batch, bool reverse) {
  using K = Kernel<Op, kColumns>;
  const int64_t packet_bytes = kColumns * c10::elementSize(batch.dtype);
  const Layout layout = layout_for(batch.offsets, batch.width / kColumns, packet_bytes, K::kRows);
  const Scratch<typename K::States> of_tiles(2 * layout.tile_blocks << layout.lane_bits);
  K kernel{op, batch.offsets, batch.limits, batch.width, reverse, layout, false, of_tiles.data()};
  const int64_t teams = batch.offsets.items * layout.strips;
  launch_blocks(layout.tile_blocks + divide_up(teams, kThreads >> layout.team_bits), kernel);
  kernel.joins_tiles = true;
  if (layout.tile_blocks > 0) launch_blocks(layout.tile_blocks, kernel);
}

}  // namespace along

// Runs `op` on a batch with items and columns, and checks its offsets. Running sums may go from the last row.
template <class Op>
void run_along(const Op& op, const Batch& batch, bool reverse = false) {
  if constexpr (std::is_same_v<typename Op::A, float>) {
    const auto addresses = reinterpret_cast<uintptr_t>(op.first.data) | reinterpret_cast<uintptr_t>(op.second.data);
    if (batch.width % 4 == 0 && addresses % (4 * c10::elementSize(batch.dtype)) == 0)
      return along::run<4>(op, batch, reverse);
  }
  along::run<1>(op, batch, reverse);
}

}  // namespace ragged::RAGGED_GRID
