#include "cpu/hop_partition/order.h"

#include <cstdlib>
#include <numeric>

namespace hopgt {
namespace {

// Whether nearly all of a sample of edges join nodes with nearby ids, as in a batch of molecules.
bool ids_are_local(const InEdges& graph) {
  const int64_t* starts = graph.starts.at<int64_t>();
  int64_t sampled = 0, far = 0;
  for (int64_t node = 0; node < graph.num_rows(); node += graph.num_rows() / 256 + 1) {
    if (starts[node] == starts[node + 1]) continue;
    for (const int64_t edge : {starts[node], starts[node + 1] - 1}) {
      far += std::abs(*graph.sources.at<int32_t>(edge) - node) >= 64;
      ++sampled;
    }
  }
  return far * 8 <= sampled;
}

// Each node's position when patches of 64 are grown breadth first, each beside the earlier ones.
std::vector<int32_t> positions_in_patches(const InEdges& graph) {
  const int64_t num_nodes = graph.num_rows(), *starts = graph.starts.at<int64_t>();
  const int32_t* sources = graph.sources.at<int32_t>();
  std::vector<int32_t> position(num_nodes, -1), order(num_nodes);
  std::vector<int64_t> next_edge(starts, starts + num_nodes);
  int32_t placed = 0, oldest_open = 0, lowest_free = 0;
  const auto place = [&](int32_t node) { order[position[node] = placed++] = node; };
  const auto place_a_source = [&](int32_t node) {
    int64_t& edge = next_edge[node];
    while (edge < starts[node + 1] && position[sources[edge]] >= 0) ++edge;
    if (edge == starts[node + 1]) return false;
    place(sources[edge++]);
    return true;
  };
  while (placed < num_nodes) {
    while (oldest_open < placed && !place_a_source(order[oldest_open])) ++oldest_open;
    if (oldest_open == placed) {
      while (position[lowest_free] >= 0) ++lowest_free;
      place(lowest_free);
    }
    for (int32_t grown = placed - 1; grown < placed && placed % 64;) {
      grown += !place_a_source(order[grown]);
    }
  }
  return position;
}

}  // namespace

std::vector<int64_t> rows_in_order(int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<int64_t> rows_by_locality(const InEdges& graph, const View& targets) {
  std::vector<int64_t> rows = rows_in_order(targets.shape[0]);
  const int64_t count = std::ssize(rows), *ids = targets.at<int64_t>();
  if (count <= 64 || ids_are_local(graph)) return rows;
  const std::vector<int32_t> position = positions_in_patches(graph);
  std::vector<int64_t> cursor(graph.num_rows() / 64 + 2);
  for (int64_t row = 0; row < count; ++row) ++cursor[position[ids[row]] / 64 + 1];
  std::partial_sum(cursor.begin(), cursor.end(), cursor.begin());
  for (int64_t row = 0; row < count; ++row) rows[cursor[position[ids[row]] / 64]++] = row;
  return rows;
}

}  // namespace hopgt
