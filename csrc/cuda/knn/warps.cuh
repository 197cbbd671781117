// The search's kernels give each warp a task of its own, so no block ever waits at a barrier.
#pragma once

#include "cuda/knn/knn.h"
#include "cuda/launch.cuh"

namespace hopgt::cuda::neighbors {

using knn::Problem, knn::Segment;

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

inline unsigned blocks_for(int64_t warps) {
  return static_cast<unsigned>(ceil_div<int64_t>(warps, kWarps));
}

__device__ inline int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
}

__device__ inline int lane() { return threadIdx.x % kWarp; }

// The last graph whose `start(graph)` is at most `place`, or else the first. Starts ascend.
template <class Start>
__device__ int64_t find_graph(const Problem& problem, int64_t place, Start start) {
  int64_t low = 0, high = problem.segments.shape[0];
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (start(middle) <= place ? low : high) = middle;
  }
  return low;
}

__device__ inline double feature(const View& matrix, int64_t row, int64_t column) {
  return matrix.dtype == DType::kFloat32 ? matrix.at<float>(row)[column]
                                         : matrix.at<double>(row)[column];
}

}  // namespace hopgt::cuda::neighbors
