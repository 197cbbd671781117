#include "scheduler.h"

#include <ucontext.h>

#include <bit>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 * 1024;

struct Fiber {
  void* registers[5];  // As __builtin_setjmp stores them.
  std::unique_ptr<char[]> stack;
};

struct Warp {
  unsigned live, waiting;
  unsigned masks[32];
  Resolve resolves[32];
  Share shares[32];
};

Fiber host;
Fiber* running = &host;
std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Fiber*> idle;
std::minstd_rand random;

// The block that is running.
const std::function<void()>* kernel;
const char* fault;
int current, live_threads;
bool backward;
uint3 coordinates[1024];
Fiber* suspended[1024];  // Null until a thread first waits.
Warp warps[32];
std::vector<int> ready, at_barrier;
Tally tally, last_tally;

// swapcontext would make a system call each time.
[[gnu::noinline]] void jump(Fiber* to) { __builtin_longjmp(to->registers, 1); }

[[gnu::noinline]] void switch_to(Fiber* to) {
  if (to == running) return;
  if (!__builtin_setjmp(std::exchange(running, to)->registers)) jump(to);
}

void fail(const char* message) {
  fault = message;
  switch_to(&host);
}

// Hands over to the thread that became ready last. One that has not started takes an idle fiber.
void run_next() {
  if (ready.empty()) {
    return fail(live_threads ? "deadlock: threads wait for others that never arrive" : nullptr);
  }
  current = ready.back();
  ready.pop_back();
  threadIdx = coordinates[current];
  if (suspended[current]) return switch_to(suspended[current]);
  Fiber* fiber = idle.back();
  idle.pop_back();
  switch_to(fiber);
}

void suspend() {
  suspended[current] = running;
  run_next();
}

void release_barrier_if_complete() {
  if (at_barrier.empty() || std::ssize(at_barrier) < live_threads) return;
  last_tally = std::exchange(tally, {});
  ready.swap(at_barrier);  // Which reverses their order.
}

void release_lanes_if_complete(int warp_index, int lane) {
  Warp& warp = warps[warp_index];
  const unsigned lanes = warp.masks[lane] & warp.live;
  if (lanes & ~warp.waiting) return;
  for (unsigned rest = lanes; rest; rest &= rest - 1) {
    const int other = std::countr_zero(rest);
    if (warp.masks[other] != warp.masks[lane]) return;
    if (warp.resolves[other] != warp.resolves[lane]) fail("lanes meet in different operations");
  }
  warp.resolves[lane](warp.shares, lanes);
  warp.waiting &= ~lanes;
  for (int step = 0; step < 32; ++step) {
    const int other = backward ? step : 31 - step;
    if (lanes >> other & 1) ready.push_back(32 * warp_index + other);
  }
}

void finish_thread() {
  Warp& warp = warps[current / 32];
  warp.live &= ~(1u << current % 32);
  --live_threads;
  for (int lane = 0; warp.waiting && lane < 32; ++lane) {
    if (warp.waiting >> lane & 1) release_lanes_if_complete(current / 32, lane);
  }
  release_barrier_if_complete();
}

[[noreturn]] void fiber_main() {
  switch_to(&host);
  while (true) {
    (*kernel)();
    finish_thread();
    idle.push_back(running);
    run_next();
  }
}

[[gnu::noinline]] void add_fiber() {
  Fiber* fiber = fibers.emplace_back(new Fiber).get();
  // Stacks a power of two apart would all share a few sets of the cache.
  const size_t bytes = kStackBytes + fibers.size() % 64 * 320;
  fiber->stack.reset(new char[bytes]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber->stack.get(), .ss_flags = 0, .ss_size = bytes};
  makecontext(&context, fiber_main, 0);
  idle.push_back(running = fiber);
  if (!__builtin_setjmp(host.registers)) setcontext(&context);
}

void run_block(int threads) {
  backward = random() & 1;
  live_threads = threads;
  tally = {};
  ready.clear();
  at_barrier.clear();
  for (Warp& warp : warps) warp.live = warp.waiting = 0;
  for (int thread = 0; thread < threads; ++thread) {
    warps[thread / 32].live |= 1u << thread % 32;
    suspended[thread] = nullptr;
    ready.push_back(backward ? thread : threads - 1 - thread);
  }
  run_next();
}

uint3 position(uint64_t index, dim3 size) {
  return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
          static_cast<unsigned>(index / size.x / size.y)};
}

}  // namespace

const char* run_grid(dim3 blocks, dim3 threads, size_t shared_bytes,
                     const std::function<void()>& body) {
  static std::mutex device;
  const std::lock_guard lock(device);
  const int block_size = threads.x * threads.y * threads.z;
  const uint64_t grid_size = uint64_t{blocks.x} * blocks.y * blocks.z;
  while (std::ssize(fibers) < block_size) add_fiber();
  for (int thread = 0; thread < block_size; ++thread) {
    coordinates[thread] = position(thread, threads);
  }
  std::vector<char> shared(shared_bytes);
  shared_memory = shared.data();
  gridDim = blocks, blockDim = threads, kernel = &body, fault = nullptr;
  const bool last_first = random() & 1;
  for (uint64_t block = 0; block < grid_size && !fault; ++block) {
    blockIdx = position(last_first ? grid_size - 1 - block : block, blocks);
    if (shared_bytes) std::memset(shared_memory, 0xFF, shared_bytes);
    run_block(block_size);
  }
  if (fault) {  // Some fibers are stuck inside the kernel.
    idle.clear();
    fibers.clear();
  }
  return fault;
}

Tally block_barrier(bool predicate) {
  tally = {tally.threads + 1, tally.votes + predicate};
  at_barrier.push_back(current);
  release_barrier_if_complete();
  suspend();
  return last_tally;
}

void warp_collective(unsigned mask, Share share, Resolve resolve) {
  Warp& warp = warps[current / 32];
  const int lane = current % 32;
  if (!(mask >> lane & 1)) fail("a lane is missing from its own mask");
  warp.masks[lane] = mask, warp.resolves[lane] = resolve, warp.shares[lane] = share;
  warp.waiting |= 1u << lane;
  release_lanes_if_complete(current / 32, lane);
  suspend();
}

}  // namespace emulator
