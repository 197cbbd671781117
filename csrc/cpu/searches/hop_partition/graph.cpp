#include "cpu/searches/hop_partition/graph.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/sets/group_edges/group_edges.h"
#include "cpu/searches/hop_partition/edge_scan.h"
#include "cpu/parallel.h"

namespace hopgt {
namespace {

using Bounds = std::pair<int64_t, int64_t>;

// Valid indices fit 31 bits, and only AVX-512 has minima and maxima of 64.
Bounds bounds_of(std::span<const int64_t> values) {
  using Longs = simd::Vec<int64_t>;
  constexpr size_t kLongs = simd::kSize<Longs>, kChains = 4;
  Longs bits = {};
  simd::Ints low[kChains], high[kChains] = {};
  std::ranges::fill(low, (simd::Ints)simd::splat<Longs>(INT32_MAX));
  size_t done = 0;
  for (; done + kChains * kLongs <= values.size(); done += kChains * kLongs) {
    HOPGT_UNROLL
    for (size_t chain = 0; chain < kChains; ++chain) {
      const Longs some = simd::load<Longs>(&values[done + chain * kLongs]);
      bits |= some;
      low[chain] = simd::min(low[chain], (simd::Ints)some);
      high[chain] = simd::max(high[chain], (simd::Ints)some);
    }
  }
  int64_t lowest = INT64_MAX, highest = INT64_MIN;
  if (simd::any(bits & ~int64_t{INT32_MAX})) done = 0;
  for (size_t chain = 0; done && chain < kChains; ++chain) {
    lowest = std::min(lowest, -simd::reduce_max(-(Longs)low[chain]));
    highest = std::max(highest, simd::reduce_max((Longs)high[chain]));
  }
  for (const int64_t value : values.subspan(done)) {
    lowest = std::min(lowest, value), highest = std::max(highest, value);
  }
  return {lowest, highest};
}

// A pass that reads the edges in order is several times faster than grouping them.
bool may_reach_little(int64_t edges, int64_t num_nodes, int64_t targets, int64_t num_hops) {
  if (edges < 512 || num_hops > 6) return false;
  const double degree = std::max(1.0, 1.0 * edges / num_nodes);
  return 8 * targets * std::pow(degree, num_hops - 1) < num_nodes;
}

// The edges into the nodes that are under `num_hops` from a target, unless they are many.
std::optional<std::vector<int64_t>> reached_edges(const View& edge_index, int64_t num_nodes,
                                                  const View& targets, int64_t num_hops,
                                                  int threads) {
  constexpr int64_t kRun = 1 << 16;
  const int64_t edges = edge_index.shape[1];
  std::vector<bool> seen(num_nodes);
  std::vector<int64_t> frontier, reached;
  const auto reach = [&](int64_t node) {
    if (!seen[node]) frontier.push_back(node);
    seen[node] = true;
  };
  for (int64_t row = 0; row < targets.shape[0]; ++row) reach(*targets.at<int64_t>(row));
  for (int64_t hop = 0; hop < num_hops && !frontier.empty(); ++hop) {
    if (std::ssize(frontier) * 4 > num_nodes) return {};
    const EdgeScan scan(edge_index, num_nodes, frontier);
    std::vector<std::vector<int64_t>> found(ceil_div(edges, kRun));
    parallel_for(std::ssize(found), threads, [&](int64_t run, int) {
      found[run] = scan.find(run * kRun, std::min(edges, (run + 1) * kRun));
    });
    const size_t before = reached.size();
    for (const std::vector<int64_t>& hits : found) {
      reached.insert(reached.end(), hits.begin(), hits.end());
      if (std::ssize(reached) * 4 > edges) return {};
    }
    frontier.clear();
    for (size_t i = before; i < reached.size() && hop + 1 < num_hops; ++i) {
      reach(*edge_index.at<int64_t>(0, reached[i]));
    }
  }
  return reached;
}

}  // namespace

std::pair<int64_t, int64_t> index_bounds(View indices, int threads) {
  constexpr int64_t kRun = 1 << 16;
  const int64_t size = indices.numel(), *values = indices.at<int64_t>();
  const auto of_run = [&](int64_t run) {
    return bounds_of({values + run * kRun, values + std::min(size, (run + 1) * kRun)});
  };
  if (size <= kRun) return size ? of_run(0) : Bounds{0, -1};
  std::vector<Bounds> runs(ceil_div(size, kRun));
  parallel_for(std::ssize(runs), threads, [&](int64_t run, int) { runs[run] = of_run(run); });
  return {std::ranges::min(runs).first, std::ranges::max(runs, {}, &Bounds::second).second};
}

HopGraph::HopGraph(View edge_index, int64_t num_nodes, View targets, int64_t num_hops,
                   bool with_ids, int threads)
    : starts_(DType::kInt64, num_nodes + 1) {
  std::optional<std::vector<int64_t>> reached;
  if (targets && may_reach_little(edge_index.shape[1], num_nodes, targets.shape[0], num_hops)) {
    reached = reached_edges(edge_index, num_nodes, targets, num_hops, threads);
  }
  std::vector<int64_t> ends;
  if (reached) {
    ends.reserve(2 * reached->size());
    for (const int end : {0, 1}) {
      for (const int64_t edge : *reached) ends.push_back(*edge_index.at<int64_t>(end, edge));
    }
    const int64_t size = std::ssize(*reached);
    edge_index = {ends.data(), DType::kInt64, 2, {2, size}, {size, 1}};
  }
  sources_.emplace(DType::kInt32, edge_index.shape[1]);
  if (with_ids) ids_.emplace(DType::kInt64, edge_index.shape[1]);
  group_edges(edge_index, edges(), threads);
  if (!reached || !with_ids) return;
  int64_t* const ids = ids_->view().at<int64_t>();
  for (size_t edge = 0; edge < reached->size(); ++edge) ids[edge] = (*reached)[ids[edge]];
}

}  // namespace hopgt
