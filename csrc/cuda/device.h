// All that is CUDA's own. test/emulator/device.h has the same names for the host.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

#include "core/portable.h"

#define RAGGED_GRID cuda
#define RAGGED_DEVICE __device__ __forceinline__
#define RAGGED_LAMBDA __device__
#define RAGGED_UNROLL _Pragma("unroll")
#define RAGGED_ASSERT(condition, message) CUDA_KERNEL_ASSERT((condition) && message)

namespace ragged::cuda {

constexpr int kWarp = 32;
constexpr int kBlockThreads = 256;

template <class Body>
__global__ void __launch_bounds__(kBlockThreads, 1) run_threads(const __grid_constant__ Body body) {
  body(int64_t{blockIdx.x} * kBlockThreads + threadIdx.x, int64_t{gridDim.x} * kBlockThreads);
}

// Runs `body(thread, threads)` on the current stream, for threads that do not communicate. There may be fewer than
// `wanted`, which is positive.
template <class Body>
void launch(int64_t wanted, const Body& body) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  const auto blocks = static_cast<unsigned>(lesser(divide_up(wanted, kBlockThreads), kMaxBlocks));
  run_threads<<<blocks, kBlockThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <class Body>
__global__ void __launch_bounds__(Body::kThreads, Body::kResidentBlocks) run_blocks(const __grid_constant__ Body body) {
  __shared__ alignas(16) char shared[sizeof(typename Body::Shared)];
  body(*reinterpret_cast<typename Body::Shared*>(shared));
}

// Runs `body(shared)` on `blocks` blocks of Body::kThreads threads, which may use the functions below.
template <class Body>
void launch_blocks(int64_t blocks, const Body& body) {
  TORCH_CHECK(blocks <= INT32_MAX, "torch_ragged: a kernel would need ", blocks, " blocks, which CUDA cannot launch.");
  run_blocks<<<static_cast<unsigned>(blocks), Body::kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

RAGGED_DEVICE int thread_index() {
  return threadIdx.x;
}

RAGGED_DEVICE int64_t block_index() {
  return blockIdx.x;
}

RAGGED_DEVICE int64_t block_count() {
  return gridDim.x;
}

// Every thread of the block must call these two.
RAGGED_DEVICE void sync_block() {
  __syncthreads();
}

RAGGED_DEVICE int count_in_block(bool condition) {
  return __syncthreads_count(condition);
}

// Every lane of the warp must call these three.
RAGGED_DEVICE void sync_warp() {
  __syncwarp();
}

RAGGED_DEVICE uint32_t ballot(bool condition) {
  return __ballot_sync(~0u, condition);
}

// The `value` of another lane, whose number is taken modulo the warp.
template <class T>
RAGGED_DEVICE T shuffle(T value, int lane) {
  uint32_t words[sizeof(T) / 4];
  static_assert(sizeof(words) == sizeof(T));
  memcpy(words, &value, sizeof(T));
  RAGGED_UNROLL
  for (uint32_t& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

// `bits` is not 0.
RAGGED_DEVICE int lowest_bit(uint32_t bits) {
  return __ffs(bits) - 1;
}

// To within two units in the last place, for a divisor below 2^126.
RAGGED_DEVICE float quick_divide(float a, float b) {
  return __fdividef(a, b);
}

// Its error grows with |x|, about as fast as the one that comes from rounding x.
RAGGED_DEVICE float quick_exp(float x) {
  return __expf(x);
}

RAGGED_DEVICE double quick_exp(double x) {
  return exp(x);
}

template <class T>
RAGGED_DEVICE void atomic_add(T* address, T value) {
  atomicAdd(address, value);
}

template <class T>
RAGGED_DEVICE T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
RAGGED_DEVICE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

inline void clear(void* data, int64_t bytes) {
  C10_CUDA_CHECK(cudaMemsetAsync(data, 0, bytes, c10::cuda::getCurrentCUDAStream()));
}

inline c10::Allocator* allocator() {
  return c10::cuda::CUDACachingAllocator::get();
}

// A stable sort by the low `bits` of the keys. Each array has a spare, and the results are in the first ones after it.
void sort_pairs(uint64_t* (&keys)[2], uint32_t* (&values)[2], int64_t count, int bits);

}  // namespace ragged::cuda
