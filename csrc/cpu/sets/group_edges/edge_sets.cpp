#include <algorithm>
#include <atomic>

#include "cpu/parallel.h"
#include "cpu/sets/group_edges/group_edges.h"

namespace hopgt {

bool edge_sets(View edge_index, int64_t num_nodes, View counts, InEdges grouped, int threads) {
  constexpr int64_t kRun = 1 << 15;
  const int64_t rows = grouped.num_rows(), edges = edge_index.shape[1], step = edge_index.stride[1];
  const uint64_t *sources = edge_index.at<uint64_t>(0), *destinations = edge_index.at<uint64_t>(1);
  std::atomic<bool> in_range = true;
  parallel_for(ceil_div(edges, kRun), threads, [&](int64_t run, int) {
    int64_t outside = 0;
    for (int64_t edge = run * kRun, end = std::min(edges, edge + kRun); edge < end; ++edge) {
      outside |= (sources[edge * step] >= static_cast<uint64_t>(num_nodes)) |
                 (destinations[edge * step] >= static_cast<uint64_t>(rows));
    }
    if (outside) in_range = false;
  });
  if (!in_range) return false;
  group_edges(edge_index, grouped, threads);
  const int64_t* starts = grouped.starts.at<int64_t>();
  std::transform(starts + 1, starts + rows + 1, starts, counts.at<int64_t>(), std::minus{});
  return true;
}

}  // namespace hopgt
