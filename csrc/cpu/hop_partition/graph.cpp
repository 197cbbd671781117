#include "cpu/hop_partition/graph.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/group_edges/group_edges.h"
#include "cpu/hop_partition/edge_scan.h"
#include "cpu/parallel.h"

namespace hopgt {
namespace {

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
  using Bounds = std::pair<int64_t, int64_t>;
  constexpr int64_t kRun = 1 << 16;
  const int64_t size = indices.numel(), *values = indices.at<int64_t>();
  const auto of_run = [&](int64_t run) {
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (int64_t i = run * kRun, end = std::min(size, i + kRun); i < end; ++i) {
      lowest = std::min(lowest, values[i]), highest = std::max(highest, values[i]);
    }
    return Bounds{lowest, highest};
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
