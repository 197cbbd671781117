// Kernels with a known result or a known fault. `samples NAME` runs one and prints what it wrote.
#include <cstdio>
#include <map>
#include <vector>

#include "cuda/launch.cuh"

using namespace hopgt::cuda;

namespace {

__global__ void shuffles(int* out) {
  const int thread = threadIdx.x;
  out[thread] = __shfl_sync(kAllLanes, thread, 11, 8);
  out[64 + thread] = __shfl_up_sync(kAllLanes, thread, 3, 16);
  out[128 + thread] = __shfl_down_sync(kAllLanes, thread, 3, 16);
  out[192 + thread] = __shfl_xor_sync(kAllLanes, thread, 5);
}

__global__ void votes(int* out) {
  const int thread = threadIdx.x;
  if (thread >= 40) return;
  out[thread] = __ballot_sync(kAllLanes, thread % 32 == 2 || thread == 9);
  out[64 + thread] = __reduce_add_sync(thread % 2 ? 0xAAAAAAAAu : 0x55555555u, thread);
  out[128 + thread] = __syncthreads_count(thread % 4 == 0);
}

template <bool kBarrier>
__global__ void reverse(int* out) {
  int* shared = dynamic_shared<int>();
  shared[threadIdx.x] = threadIdx.x;
  if (kBarrier) __syncthreads();
  out[threadIdx.x] = shared[63 - threadIdx.x];
}

__global__ void deadlock(int*) { threadIdx.x ? __syncwarp() : __syncthreads(); }
__global__ void wrong_mask(int*) { __syncwarp(1); }
__global__ void mixed_operations(int*) { threadIdx.x ? __syncwarp() : (void)__any_sync(~0u, 1); }
__global__ void past_global(int* out) { out[193 + threadIdx.x] = 1; }
__global__ void past_shared(int*) { dynamic_shared<int>()[1 + threadIdx.x] = 1; }
__global__ void misaligned(int* out) { *reinterpret_cast<int4*>(out + 1) = {}; }

struct Sample {
  void (*kernel)(int*);
  dim3 blocks = 1, threads = 64;
  size_t shared_bytes = 256;
  Stream stream = emulator::kStream;
};

}  // namespace

int main(int, char** arguments) try {
  const std::map<std::string, Sample> samples = {
      {"shuffles", {shuffles}},
      {"votes", {votes}},
      {"barrier", {reverse<true>}},
      {"no_barrier", {reverse<false>}},
      {"deadlock", {deadlock}},
      {"wrong_mask", {wrong_mask}},
      {"mixed_operations", {mixed_operations}},
      {"past_global", {past_global}},
      {"past_shared", {past_shared}},
      {"misaligned", {misaligned}},
      {"tall_grid", {.kernel = votes, .blocks = {1, 65536}}},
      {"large_block", {.kernel = votes, .threads = {32, 33}}},
      {"large_shared", {.kernel = votes, .shared_bytes = 100 * 1024}},
      {"default_stream", {.kernel = votes, .stream = 0}}};
  const Sample sample = samples.at(arguments[1]);
  std::vector<int> out(256);
  launch(sample.kernel, sample.blocks, sample.threads, sample.shared_bytes, sample.stream,
         out.data());
  for (const int value : out) std::printf("%d ", value);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
