// Helpers for KNN's kernels, most of which give each warp one query or one row.
#pragma once

#include "cuda/knn/knn.h"
#include "cuda/launch.cuh"

namespace hopgt::cuda::neighbors {

using knn::Problem, knn::Segment;

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

inline unsigned blocks_for(int64_t warps) {
  return static_cast<unsigned>(ceil_div<int64_t>(warps, kWarps));
}

inline unsigned blocks_for_threads(int64_t threads) {
  return static_cast<unsigned>(ceil_div<int64_t>(threads, kThreads));
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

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

__device__ inline int64_t graph_of_point(const Problem& problem, int64_t row) {
  return find_graph(problem, row, [&](int64_t graph) { return problem.segment(graph).x_begin; });
}

__device__ inline int64_t graph_of_query(const Problem& problem, int64_t row) {
  return find_graph(problem, row, [&](int64_t graph) { return problem.segment(graph).y_begin; });
}

// A warp writes the edges of `query`. `best` has its `size` nearest points, in order.
template <class Entry>
__device__ void write_edges(const Problem& problem, int64_t query, const Entry* best,
                            int64_t size) {
  const int64_t start = *problem.starts.at<int64_t>(query);
  int found = 0;
  for (int64_t i = lane(); i < size; i += kWarp) {
    if (problem.out_found && best[i].distance >= problem.reach) break;
    ++found;
    *problem.out_neighbors.at<int64_t>(start + i) = knn::original_row(problem.x_ids, best[i].point);
    if (problem.out_queries)
      *problem.out_queries.at<int64_t>(start + i) = knn::original_row(problem.y_ids, query);
    if (problem.out_distances) problem.write_distance(start + i, best[i].distance);
  }
  if (!problem.out_found) return;
  found = __reduce_add_sync(kAllLanes, found);
  if (lane() == 0) *problem.out_found.at<int64_t>(query) = found;
}

}  // namespace hopgt::cuda::neighbors
