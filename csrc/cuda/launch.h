// All that is CUDA's own. The rest of this folder is compiled twice: by nvcc, and by emulator.cpp for the host, where
// tests run each thread's body in turn. So threads must not communicate within a launch.
#pragma once

#include <cstring>

#include "core/kernels.h"

#ifdef __CUDACC__
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#define RAGGED_GRID cuda
#define RAGGED_DEVICE __device__
#define RAGGED_ASSERT(condition, message) CUDA_KERNEL_ASSERT((condition) && message)
#else
#include <c10/core/CPUAllocator.h>
#define RAGGED_GRID emulated
#define RAGGED_DEVICE
#define RAGGED_ASSERT(condition, message) defer_assert(condition, message)
#endif

namespace ragged::RAGGED_GRID {

constexpr int kWarp = 32;
constexpr int kBlockThreads = 256;

#ifdef __CUDACC__

template <class Body>
__global__ void __launch_bounds__(kBlockThreads) run_threads(const __grid_constant__ Body body) {
  body(int64_t{blockIdx.x} * kBlockThreads + threadIdx.x, int64_t{gridDim.x} * kBlockThreads);
}

// Runs `body(thread, threads)` on the current stream. There may be fewer threads than `wanted`, which is positive.
template <class Body>
void launch(int64_t wanted, const Body& body) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  const auto blocks = static_cast<unsigned>(lesser(divide_up(wanted, kBlockThreads), kMaxBlocks));
  run_threads<<<blocks, kBlockThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(body);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

inline c10::Allocator* allocator() {
  return c10::cuda::CUDACachingAllocator::get();
}

template <class T>
__device__ T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
__device__ void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

#else

// As on a GPU, the other threads go on after one has failed.
inline thread_local const char* failed_assert = nullptr;

inline void defer_assert(bool condition, const char* message) {
  if (!condition) failed_assert = message;
}

template <class Body>
void launch(int64_t wanted, const Body& body) {
  TORCH_CHECK(wanted > 0, "invalid configuration: a launch without threads");
  const int64_t threads = lesser(divide_up(wanted, kBlockThreads), emulated_blocks()) * kBlockThreads;
  failed_assert = nullptr;
  // Last to first, to expose code that counts on an order.
  for (int64_t thread = threads - 1; thread >= 0; --thread) body(thread, threads);
  TORCH_CHECK(!failed_assert, "device-side assert: ", failed_assert);
}

inline c10::Allocator* allocator() {
  return c10::GetCPUAllocator();
}

template <class T>
T load(const void* address) {
  defer_assert(reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0, "misaligned load");
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void store(void* address, const T& value) {
  defer_assert(reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0, "misaligned store");
  std::memcpy(address, &value, sizeof(T));
}

#endif

// Memory for kernels on the current stream. It may be freed while they are queued: reuse comes later on that stream.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(allocator()->allocate(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  c10::DataPtr memory_;
};

template <class Body>
struct Strided {
  int64_t count;
  Body body;

  RAGGED_DEVICE void operator()(int64_t thread, int64_t threads) const {
    for (int64_t i = thread; i < count; i += threads) body(i);
  }
};

// Runs `body(i)` for each i below `count`.
template <class Body>
void for_each(int64_t count, const Body& body) {
  if (count > 0) launch(count, Strided<Body>{count, body});
}

CopyKernels copy_kernels();
SparseKernels sparse_kernels();
ItemKernels item_kernels();
void attention(const Attention& a);
void attention_backward(const Attention& a, const AttentionGrads& grads);

}  // namespace ragged::RAGGED_GRID
