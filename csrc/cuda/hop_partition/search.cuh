// What the partition's kernels share: their view of a search, and a balanced walk over in-edges.
#pragma once

#include <algorithm>

#include "cuda/hop_partition/hop_partition.h"
#include "cuda/launch.cuh"

namespace hopgt::cuda {

struct Search {
  explicit Search(const HopSearch& search)
      : edge_starts(search.graph.starts.at<int64_t>()),
        sources(search.graph.sources.at<int32_t>()),
        targets(search.targets.at<int64_t>()),
        counts(search.sets.counts.at<int64_t>()),
        starts(search.sets.starts.at<int64_t>()),
        members(search.sets.members.at<int32_t>()),
        bitmaps(search.sets.bitmaps.at<uint32_t>()),
        num_nodes(search.graph.num_rows()),
        num_hops(search.sets.counts.shape[1] - 1),
        keep(search.keep),
        seed(search.seed) {}

  __device__ bool is_counting() const { return !starts; }
  __device__ int64_t& count(int64_t row, int64_t hop) const {
    return counts[row * (num_hops + 1) + hop];
  }
  __device__ int64_t start(int64_t row, int64_t hop) const {
    return starts[row * (num_hops + 1) + hop];
  }
  __device__ int32_t* list(int64_t row, int64_t hop) const { return members + start(row, hop); }

  // As 32-bit words, which is the same layout on a little-endian machine.
  __device__ uint32_t* bitmap(int64_t row, int64_t hop) const {
    return bitmaps + start(row, hop) * 2 * ceil_div<int64_t>(num_nodes, 64);
  }

  const int64_t* edge_starts;
  const int32_t* sources;
  const int64_t* targets;
  int64_t* counts;
  const int64_t* starts;
  int32_t* members;
  uint32_t* bitmaps;
  int64_t num_nodes, num_hops, keep, seed;
};

template <class T>
struct Prefix {
  T before, total;
};

template <class T>
__device__ Prefix<T> warp_prefix_sum(T value) {
  const int lane = threadIdx.x % kWarp;
  T sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  return {sum - value, __shfl_sync(kAllLanes, sum, kWarp - 1)};
}

template <int kThreads, class T>
__device__ Prefix<T> block_prefix_sum(T value) {
  const Prefix<T> lanes = warp_prefix_sum(value);
  if constexpr (kThreads == kWarp) {
    return lanes;
  } else {
    __shared__ T totals[kWarp];
    __shared__ Prefix<T> warps[kWarp];
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    if (lane == 0) totals[warp] = lanes.total;
    __syncthreads();
    if (warp == 0) warps[lane] = warp_prefix_sum<T>(lane < kThreads / kWarp ? totals[lane] : 0);
    __syncthreads();
    return {warps[warp].before + lanes.before, warps[warp].total};
  }
}

struct alignas(8) TaggedNode {
  int32_t node;
  uint32_t tag;
};

// The block calls visit(source, tag, edge) for each in-edge of node_at(0) .. node_at(size - 1).
// Threads get equal numbers of edges, so a hub is split across the block. A thread skips ahead
// when `visit` returns false. Gives up, and returns false, if there are more than `max_edges`.
// Unless `size` is zero, there is a barrier before the first visit and after the last.
template <int kThreads, class NodeAt, class Visit>
__device__ bool for_each_in_edge(const Search& search, int64_t size, int64_t max_edges,
                                 NodeAt node_at, Visit visit) {
  // Consecutive edges share one binary search, and their loads overlap.
  constexpr int kRun = kThreads == kWarp ? 2 : 4;
  // A chunk's edges are numbered from zero. Number n of a node is edge n + shift of the graph.
  __shared__ int64_t ends[kThreads], shifts[kThreads];
  __shared__ uint32_t tags[kThreads];
  const int thread = threadIdx.x;
  for (int64_t chunk = 0; chunk < size; chunk += kThreads) {
    int64_t start = 0, degree = 0;
    if (chunk + thread < size) {
      const TaggedNode entry = node_at(chunk + thread);
      start = __ldg(search.edge_starts + entry.node);
      degree = __ldg(search.edge_starts + entry.node + 1) - start;
      tags[thread] = entry.tag;
    }
    const Prefix<int64_t> edges = block_prefix_sum<kThreads>(degree);
    max_edges -= edges.total;
    if (max_edges < 0) return false;
    ends[thread] = edges.before + degree;
    shifts[thread] = start - edges.before;
    __syncthreads();

    bool wanted = true;
    for (int64_t first = kRun * thread; first < edges.total && wanted; first += kRun * kThreads) {
      int owner = 0;
#pragma unroll
      for (int step = kThreads / 2; step > 0; step /= 2) {
        if (ends[owner + step - 1] <= first) owner += step;
      }
      int owners[kRun];
      int32_t sources[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int64_t number = min(first + i, edges.total - 1);
        while (ends[owner] <= number) ++owner;
        owners[i] = owner;
        sources[i] = __ldg(search.sources + (number + shifts[owner]));
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i < edges.total && wanted) {
          wanted = visit(sources[i], tags[owners[i]], first + i + shifts[owners[i]]);
        }
      }
    }
    __syncthreads();
  }
  return true;
}

// Enough blocks for `items`, where a kernel strides over those past the largest grid.
inline unsigned blocks_for(int64_t items, int64_t per_block) {
  return std::min<int64_t>(ceil_div(items, per_block), INT32_MAX);
}

}  // namespace hopgt::cuda
