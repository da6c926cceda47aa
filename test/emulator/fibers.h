// The threads of a block, as fibers on one thread of the host.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <cstddef>

namespace ragged::emulated {

constexpr int kWarp = 32;
using Message = std::array<char, 128>;

// Each warp runs as far as it can before the next one starts, so a missing barrier shows in one of the two orders.
// Raises if some threads wait at a barrier or a shuffle that the others do not reach.
void run_block(int threads, bool backwards, c10::function_ref<void()> body);

int thread_index();
int count_in_block(bool condition);
// Waits for the warp, and gives the message of each lane.
const Message* exchange_in_warp(const void* message, size_t bytes);

}  // namespace ragged::emulated
