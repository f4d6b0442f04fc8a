// Each CUDA thread is a fiber, and each warp runs as far ahead of the others as its barriers let
// it. Blocks take their warps and lanes forwards, backwards and shuffled in turn, so that a kernel
// which lacks a barrier reads stale memory and gives a wrong result, the same one on every run.
#include "harness/grid.h"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

extern "C" char edata, end;  // the linker's bounds of zero-initialised static memory

namespace ottava::harness {

Index threadIdx;
Index blockIdx;
Index blockDim;
Index gridDim;

namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = size_t{256} << 10;

enum class State : uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kReturned };

struct Fiber {
  void* registers[5] = {};
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  std::unique_ptr<ucontext_t> entry;  // until the fiber has started
  State state = State::kReturned;
  uint64_t offered = 0;
};

Fiber scheduler;
std::array<Fiber, 1024> fibers;
std::array<uint64_t, kLanes> exchanged;
const std::function<void()>* current_kernel = nullptr;

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "block %u of a kernel: %s\n", blockIdx.x, reason);
  std::abort();
}

// swapcontext would make a system call at each switch.
__attribute__((noinline)) void jump_to(Fiber& fiber) {
  static std::unique_ptr<ucontext_t> entry;
  if (!fiber.entry) __builtin_longjmp(fiber.registers, 1);
  entry = std::move(fiber.entry);
  setcontext(entry.get());
}

__attribute__((noinline)) void switch_fibers(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  const bool sanitized = __sanitizer_start_switch_fiber != nullptr;
  if (sanitized) __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.registers) == 0) jump_to(to);
  if (sanitized) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void wait(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  switch_fibers(self, scheduler);
}

void fiber_main() {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  }
  while (true) {
    (*current_kernel)();
    wait(State::kReturned);
  }
}

void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.stack == nullptr) {
    fiber.entry = std::make_unique<ucontext_t>();
    getcontext(fiber.entry.get());
    fiber.stack = fiber.entry->uc_stack.ss_sp = std::malloc(kStackBytes);
    fiber.stack_bytes = fiber.entry->uc_stack.ss_size = kStackBytes;
    makecontext(fiber.entry.get(), fiber_main, 0);
  }
  threadIdx.x = thread;
  switch_fibers(scheduler, fiber);
}

std::vector<unsigned> ordering(unsigned count, unsigned turn) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (turn % 3 == 1) std::reverse(order.begin(), order.end());
  if (turn % 3 == 2) std::shuffle(order.begin(), order.end(), std::minstd_rand(turn));
  return order;
}

// Until each lane has returned or waits for the block.
void run_warp(unsigned first, const std::vector<unsigned>& lanes) {
  while (true) {
    unsigned meeting = 0;
    for (const unsigned lane : lanes) {
      if (fibers[first + lane].state == State::kReady) resume(first + lane);
      meeting += fibers[first + lane].state == State::kAtWarpBarrier ? 1 : 0;
    }
    if (meeting == 0) return;
    if (meeting != kLanes) fail("only some lanes reached a shuffle");
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      exchanged[lane] = fibers[first + lane].offered;
      fibers[first + lane].state = State::kReady;
    }
  }
}

void run_block() {
  static unsigned turn = 0;
  ++turn;
  const std::vector<unsigned> warps = ordering((blockDim.x + kLanes - 1) / kLanes, turn);
  const std::vector<unsigned> lanes = ordering(kLanes, turn);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = State::kReady;
  for (bool waiting = true; waiting;) {
    for (const unsigned warp : warps) run_warp(warp * kLanes, lanes);
    waiting = false;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      if (fibers[thread].state != State::kAtBlockBarrier) continue;
      fibers[thread].state = State::kReady;
      waiting = true;
    }
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  static unsigned turn = 0;
  current_kernel = &kernel;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (const unsigned block : ordering(blocks, ++turn)) {
    blockIdx.x = block;
    run_block();
  }
}

void meet_block() { wait(State::kAtBlockBarrier); }

const std::array<uint64_t, kLanes>& meet_warp(unsigned mask, uint64_t value) {
  if (mask != ~0U) fail("the harness runs shuffles over whole warps only");
  fibers[threadIdx.x].offered = value;
  wait(State::kAtWarpBarrier);
  return exchanged;
}

void require_global(const void* address) {
  if (std::less<const void*>()(address, &edata) || !std::less<const void*>()(address, &end)) return;
  std::fputs("an instruction for global memory was given shared memory\n", stderr);
  std::abort();
}

}  // namespace ottava::harness
