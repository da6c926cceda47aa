// Shares work among threads where each head of each item is a task of its own cost.
#pragma once

#include "cpu/kernels.h"

namespace ragged::cpu {

// The heads [head, end_head) of the items [first, last). A costly head is cut into `parts` shares.
struct Share {
  int64_t first;
  int64_t last;
  int64_t head;
  int64_t end_head;
  int64_t part;
  int64_t parts;

  // Pieces are dealt in turn, which evens out a cost that grows along the item.
  bool owns(int64_t piece) const { return parts == 1 || piece % parts == part; }
};

struct Sharing {
  bool parts_repeat_work = false;  // then a head is cut only if it would keep the other threads waiting
  int64_t workers = 0;             // if positive, shares go to so many workers in a fixed order
};

// `cost(item)` is that of one head, in multiplications. The body also gets the number of its worker.
void for_each_share(int64_t items, int64_t heads, c10::function_ref<double(int64_t)> cost, Sharing sharing,
                    c10::function_ref<void(const Share&, int64_t)> body);

}  // namespace ragged::cpu
