#include "cpu/schedule.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <vector>

namespace ragged::cpu {
namespace {

constexpr int64_t kTaskCost = 32 << 10;  // less is not worth waking a thread for
constexpr int64_t kItemCost = 32;
constexpr int64_t kTasksPerThread = 16;

}  // namespace

int64_t thread_count() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

void for_each_block(const Offsets& offsets, int64_t width, Schedule schedule,
                    c10::function_ref<void(const Block&)> body) {
  const int64_t slices = divide_up(width, schedule.max_columns), threads = thread_count();
  const auto run = [&](int64_t first, int64_t last, int64_t slice, bool shared) {
    const auto edge = [&](int64_t i) { return i * (width / slices) + lesser(i, width % slices); };
    body({first, last, edge(slice), edge(slice + 1) - edge(slice), shared});
  };
  // Of one slice of the items before `item`. As a double, it cannot overflow.
  const double row_cost = static_cast<double>(divide_up(width, slices)) * schedule.element_cost;
  const auto cost = [&](int64_t item) { return offsets[item] * row_cost + item * (kItemCost + row_cost / 4); };
  const double total = cost(offsets.items) * slices;
  if (threads == 1 || total < 2 * kTaskCost) {
    for (int64_t slice = 0; slice < slices; ++slice) run(0, offsets.items, slice, false);
    return;
  }

  const double task_cost = std::max<double>(kTaskCost, total / (threads * kTasksPerThread));
  std::vector<std::pair<int64_t, int64_t>> tasks;
  for (int64_t first = 0, last; first < offsets.items; first = last) {
    last = first + 1;
    for (int64_t beyond = offsets.items + 1; beyond - last > 1;) {
      const int64_t middle = last + (beyond - last) / 2;
      (cost(middle) - cost(first) <= task_cost ? last : beyond) = middle;
    }
    if (schedule.splits_items && cost(last) - cost(first) > std::max<double>(2 * kTaskCost, total / (4 * threads))) {
      for (int64_t slice = 0; slice < slices; ++slice) run(first, last, slice, true);
    } else {
      tasks.emplace_back(first, last);
    }
  }
  const int64_t jobs = tasks.size() * slices;
  std::atomic<int64_t> next{0};
  in_parallel(lesser(threads, jobs), 1, [&](int64_t, int64_t) {
    for (int64_t job; (job = next++) < jobs;)
      run(tasks[job / slices].first, tasks[job / slices].second, job % slices, false);
  });
}

}  // namespace ragged::cpu
