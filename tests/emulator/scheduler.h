// Runs a grid on one host thread: block after block, with a fiber for each CUDA thread that waits.
//
// A warp runs as far as it can before another starts, and the order of blocks, warps and lanes
// changes from block to block, so a missing barrier shows as a wrong result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulator {

inline void* shared_memory;  // The block's dynamic shared memory. It starts as 0xFF bytes: NaN.

// Returns what the kernel did wrong, or null.
const char* run_grid(dim3 blocks, dim3 threads, size_t shared_bytes,
                     const std::function<void()>& kernel);

// Waits for the block's live threads, and counts them and their true predicates.
struct Tally {
  int threads, votes;
};
Tally block_barrier(bool predicate);

// A lane's part in a warp operation. It lives on that lane's stack.
struct Share {
  const void* input;
  void* output;
};
using Resolve = void (*)(const Share* shares, unsigned lanes);

// Waits for the live lanes of `mask`. The last to arrive calls `resolve` for them all.
void warp_collective(unsigned mask, Share share, Resolve resolve);

}  // namespace emulator
