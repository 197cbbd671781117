#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/sets/attention/attention.h"
#include "cpu/sets/group_edges/group_edges.h"
#include "cpu/parallel.h"

namespace hopgt {

bool edge_sets(View edge_index, int64_t num_nodes, bool self_loops, View counts, InEdges grouped,
               int threads) {
  constexpr int64_t kRun = 1 << 15;
  const int64_t rows = grouped.num_rows(), edges = edge_index.shape[1];
  const int64_t runs = ceil_div(edges, kRun), step = edge_index.stride[1];
  const int64_t *sources = edge_index.at<int64_t>(0), *destinations = edge_index.at<int64_t>(1);
  const auto for_each_edge = [=](int64_t run, auto visit) {
    for (int64_t edge = run * kRun, end = std::min(edges, edge + kRun); edge < end; ++edge)
      visit(sources[edge * step], destinations[edge * step]);
  };

  std::vector<int64_t> kept(runs + 1), outside(runs);
  parallel_for(runs, threads, [&](int64_t run, int) {
    int64_t others = 0, bad = 0;
    for_each_edge(run, [&](uint64_t source, uint64_t destination) {
      others += source != destination;
      bad |= (source >= static_cast<uint64_t>(num_nodes)) |
             (destination >= static_cast<uint64_t>(rows));
    });
    kept[run + 1] = others, outside[run] = bad;
  });
  if (std::ranges::count(outside, 1)) return false;

  std::unique_ptr<int64_t[]> replaced;
  if (self_loops) {
    std::partial_sum(kept.begin(), kept.end(), kept.begin());
    const int64_t size = kept.back() + std::min(rows, num_nodes);
    replaced.reset(new int64_t[2 * size]);
    parallel_for(runs, threads, [&](int64_t run, int) {
      int64_t* out = replaced.get() + kept[run];
      for_each_edge(run, [&out, size](int64_t source, int64_t destination) {
        if (source != destination) out[size] = destination, *out++ = source;
      });
    });
    for (int64_t* side : {replaced.get(), replaced.get() + size})
      std::iota(side + kept.back(), side + size, 0);
    edge_index = {replaced.get(), DType::kInt64, 2, {2, size}, {size, 1}};
  }
  group_edges(edge_index, grouped, threads);

  const int64_t* starts = grouped.starts.at<int64_t>();
  std::transform(starts + 1, starts + rows + 1, starts, counts.at<int64_t>(), std::minus{});
  const int64_t used = edge_index.shape[1], unused = grouped.sources.numel() - used;
  std::fill_n(grouped.sources.at<int32_t>(used), unused, 0);
  if (grouped.edge_ids) std::fill_n(grouped.edge_ids.at<int64_t>(used), unused, 0);
  return true;
}

}  // namespace hopgt
