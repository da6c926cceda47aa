// csrc/cuda/device.h for the host, so that the CUDA kernels are tested where there is no GPU.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "emulator/fibers.h"

#define RAGGED_GRID emulated
#define RAGGED_DEVICE inline
#define RAGGED_LAMBDA
#define RAGGED_UNROLL
#define RAGGED_ASSERT(condition, message) defer_assert(condition, message)

namespace ragged::emulated {

constexpr int kBlockThreads = 256;

// As on a GPU, the other threads go on after one has failed.
inline thread_local const char* failed_assert = nullptr;
inline thread_local int64_t current_block = 0, current_blocks = 0;

inline void defer_assert(bool condition, const char* message) {
  if (!condition && !failed_assert) failed_assert = message;
}

// Calls `body` on each number below `count`, in the order that the tests ask for.
template <class Body>
void run_in_order(int64_t count, const Body& body) {
  TORCH_CHECK(count > 0, "invalid configuration: a launch without threads");
  failed_assert = nullptr;
  const bool backwards = emulation().backwards;
  for (int64_t i = 0; i < count; ++i) body(backwards ? count - 1 - i : i);
  TORCH_CHECK(!failed_assert, "device-side assert: ", failed_assert);
}

template <class Body>
void launch(int64_t wanted, const Body& body) {
  const int64_t threads = lesser(divide_up(wanted, kBlockThreads), emulation().blocks) * kBlockThreads;
  run_in_order(threads, [&](int64_t thread) { body(thread, threads); });
}

template <class Body>
void launch_blocks(int64_t blocks, const Body& body) {
  const auto shared = std::make_unique<typename Body::Shared>();
  run_in_order(blocks, [&](int64_t block) {
    current_block = block, current_blocks = blocks;
    std::memset(static_cast<void*>(shared.get()), 0xff, sizeof(*shared));  // nans, for a read before any write
    run_block(Body::kThreads, emulation().backwards, [&] { body(*shared); });
  });
}

inline int64_t block_index() {
  return current_block;
}

inline int64_t block_count() {
  return current_blocks;
}

inline void sync_block() {
  count_in_block(false);
}

template <class T>
T shuffle(T value, int lane) {
  static_assert(sizeof(T) <= sizeof(Message));
  std::memcpy(static_cast<void*>(&value), &exchange_in_warp(&value, sizeof(T))[lane % kWarp], sizeof(T));
  return value;
}

inline uint32_t ballot(bool condition) {
  const Message* votes = exchange_in_warp(&condition, 1);
  uint32_t bits = 0;
  for (int lane = 0; lane < kWarp; ++lane) bits |= static_cast<uint32_t>(votes[lane][0]) << lane;
  return bits;
}

inline void sync_warp() {
  ballot(false);
}

inline int lowest_bit(uint32_t bits) {
  return __builtin_ctz(bits);
}

inline float quick_divide(float a, float b) {
  return a / b;
}

template <class A>
A quick_exp(A x) {
  return std::exp(x);
}

template <class T>
void atomic_add(T* address, T value) {
  *address += value;
}

template <class T>
T load(const void* address) {
  defer_assert(reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0, "misaligned load");
  T value;
  std::memcpy(static_cast<void*>(&value), address, sizeof(T));
  return value;
}

template <class T>
void store(void* address, const T& value) {
  defer_assert(reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0, "misaligned store");
  std::memcpy(address, &value, sizeof(T));
}

inline void clear(void* data, int64_t bytes) {
  std::memset(data, 0, bytes);
}

inline c10::Allocator* allocator() {
  return c10::GetCPUAllocator();
}

inline void sort_pairs(uint64_t* (&keys)[2], uint32_t* (&values)[2], int64_t count, int bits) {
  const uint64_t mask = bits < 64 ? (uint64_t{1} << bits) - 1 : UINT64_MAX;
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return (keys[0][a] & mask) < (keys[0][b] & mask); });
  for (int64_t i = 0; i < count; ++i) keys[1][i] = keys[0][order[i]], values[1][i] = values[0][order[i]];
  std::swap(keys[0], keys[1]);
  std::swap(values[0], values[1]);
}

}  // namespace ragged::emulated
