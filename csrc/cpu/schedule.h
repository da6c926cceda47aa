// Shares the items of a batch among threads, by work and not by count.
#pragma once

#include "cpu/kernels.h"

namespace ragged::cpu {

// Some columns of the items [first, last).
struct Block {
  int64_t first;
  int64_t last;
  int64_t column;
  int64_t columns;
  // One item, too long for one thread. Such blocks run one after another, and the body splits their rows.
  bool shared;
};

struct Schedule {
  int64_t max_columns;   // rows wider than this are cut evenly
  int64_t element_cost;  // in units of one addition
  bool splits_items;
};

void for_each_block(const Offsets& offsets, int64_t width, Schedule schedule,
                    c10::function_ref<void(const Block&)> body);

int64_t thread_count();

}  // namespace ragged::cpu
