#include "cpu/shares.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/schedule.h"

namespace ragged::cpu {

void for_each_share(int64_t items, int64_t heads, c10::function_ref<double(int64_t)> cost, Sharing sharing,
                    c10::function_ref<void(const Share&, int64_t)> body) {
  constexpr double kLeastCost = 1 << 17;  // less is not worth waking a thread for
  constexpr int64_t kSharesPerThread = 16;
  const int64_t threads = sharing.workers ? sharing.workers : thread_count();
  double total = 0;
  for (int64_t item = 0; item < items && threads > 1; ++item) total += cost(item) * heads;
  if (total < 2 * kLeastCost) return body({0, items, 0, heads, 0, 1}, 0);

  const double wanted = std::max(kLeastCost, total / (threads * kSharesPerThread));
  const double largest = sharing.parts_repeat_work ? 1.25 * total / threads : 2 * wanted;
  std::vector<std::pair<double, Share>> shares;
  bool open = false;  // whether the last share takes more items
  for (int64_t item = 0; item < items; ++item) {
    const double each = cost(item);
    if (each * heads <= wanted) {
      if (!open) shares.push_back({0, {item, item, 0, heads, 0, 1}});
      shares.back().second.last = item + 1;
      open = (shares.back().first += each * heads) < wanted;
      continue;
    }
    open = false;
    const int64_t step = greater(wanted / each, 1), parts = each > largest ? lesser(each / wanted, 2 * threads) : 1;
    for (int64_t head = 0; head < heads; head += step) {
      for (int64_t part = 0; part < greater(parts, 1); ++part) {
        const Share share{item, item + 1, head, lesser(head + step, heads), part, greater(parts, 1)};
        shares.push_back({each * (share.end_head - head) / share.parts, share});
      }
    }
  }
  std::stable_sort(shares.begin(), shares.end(), [](const auto& a, const auto& b) { return a.first > b.first; });
  const int64_t count = shares.size();
  std::atomic<int64_t> next{0};
  in_parallel(lesser(threads, count), 1, [&](int64_t worker, int64_t end) {
    for (; sharing.workers && worker < end; ++worker) {
      for (int64_t i = worker; i < count; i += threads) body(shares[i].second, worker);
    }
    for (int64_t i; !sharing.workers && (i = next++) < count;) body(shares[i].second, 0);
  });
}

}  // namespace ragged::cpu
