// A fiber is started with makecontext. From then on it switches by _longjmp, which makes no system call.
#undef _FORTIFY_SOURCE     // it refuses a jump to another stack
#define _XOPEN_SOURCE 700  // for ucontext.h on macOS
#include "emulator/fibers.h"

#include <sanitizer/common_interface_defs.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace ragged::emulated {
namespace {

constexpr size_t kStackBytes = 64 << 10;

enum class Waits { kForWarp, kForBlock, kDone };

struct Context {
  jmp_buf registers;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber : Context {
  std::unique_ptr<char[]> memory;
  Waits waits = Waits::kDone;
  int exchanges = 0;
};

struct Scheduler : Context {
  std::vector<std::unique_ptr<Fiber>> fibers;  // kept from block to block
  std::vector<Message> messages[2];            // two, since a lane may send the next before others have read the last
  c10::function_ref<void()> body;
  int current = 0, votes = 0, last_votes = 0;
};

thread_local Scheduler scheduler;

// AddressSanitizer must be told of each change of stack.
void announce_switch([[maybe_unused]] void** own_frames, [[maybe_unused]] const Context& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(own_frames, to.stack, to.stack_bytes);
#endif
}

void announce_arrival([[maybe_unused]] void* own_frames, [[maybe_unused]] Context* from = nullptr) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(own_frames, from ? &from->stack : nullptr, from ? &from->stack_bytes : nullptr);
#endif
}

// `start` is for a fiber that has not run yet.
[[gnu::noinline]] void switch_to(Context& from, Context& to, const ucontext_t* start = nullptr) {
  void* frames = nullptr;
  announce_switch(&frames, to);
  if (_setjmp(from.registers) == 0) {
    if (start) setcontext(start);
    _longjmp(to.registers, 1);
  }
  announce_arrival(frames);
}

void wait(Waits what) {
  Scheduler& s = scheduler;
  s.fibers[s.current]->waits = what;
  switch_to(*s.fibers[s.current], s);
}

void serve_blocks() {
  announce_arrival(nullptr, &scheduler);
  while (true) {
    wait(Waits::kDone);
    scheduler.body();
  }
}

void add_fiber(Scheduler& s) {
  s.current = static_cast<int>(s.fibers.size());
  Fiber& fiber = *s.fibers.emplace_back(std::make_unique<Fiber>());
  fiber.memory.reset(new char[kStackBytes]);
  fiber.stack = fiber.memory.get(), fiber.stack_bytes = kStackBytes;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.memory.get(), start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, serve_blocks, 0);
  switch_to(s, fiber, &start);
  for (auto& messages : s.messages) messages.emplace_back();
}

// What all of `count` fibers wait for.
Waits common_wait(Scheduler& s, int first, int count) {
  const Waits waits = s.fibers[first]->waits;
  for (int i = first; i < first + count; ++i) {
    if (s.fibers[i]->waits == waits) continue;
    s.fibers.clear();  // they are stuck within the kernel
    throw std::runtime_error("deadlock: the threads of a block or warp do not all reach a barrier or shuffle");
  }
  return waits;
}

}  // namespace

void run_block(int threads, bool backwards, c10::function_ref<void()> body) {
  Scheduler& s = scheduler;
  while (static_cast<int>(s.fibers.size()) < threads) add_fiber(s);
  s.body = body, s.votes = 0;
  for (int thread = 0; thread < threads; ++thread) s.fibers[thread]->exchanges = 0;
  do {
    for (int first = 0; first < threads; first += kWarp) {
      do {
        for (int i = first; i < first + kWarp; ++i) {
          s.current = backwards ? threads - 1 - i : i;
          switch_to(s, *s.fibers[s.current]);
        }
      } while (common_wait(s, s.current / kWarp * kWarp, kWarp) == Waits::kForWarp);
    }
    s.last_votes = s.votes, s.votes = 0;
  } while (common_wait(s, 0, threads) == Waits::kForBlock);
}

int thread_index() {
  return scheduler.current;
}

int count_in_block(bool condition) {
  scheduler.votes += condition;
  wait(Waits::kForBlock);
  return scheduler.last_votes;
}

const Message* exchange_in_warp(const void* message, size_t bytes) {
  Scheduler& s = scheduler;
  const int thread = s.current;
  Message* messages = s.messages[s.fibers[thread]->exchanges++ % 2].data();
  std::memcpy(&messages[thread], message, bytes);
  wait(Waits::kForWarp);
  return messages + thread / kWarp * kWarp;
}

}  // namespace ragged::emulated
