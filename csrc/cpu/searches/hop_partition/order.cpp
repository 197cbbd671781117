#include "cpu/searches/hop_partition/order.h"

#include <cstdlib>
#include <numeric>

#include "cpu/parallel.h"

namespace hopgt {
namespace {

// Whether nearly all of a sample of edges join nodes whose ids are under `distance` apart.
bool ids_are_local(const InEdges& graph, int64_t distance) {
  const int64_t* starts = graph.starts.at<int64_t>();
  int64_t sampled = 0, far = 0;
  for (int64_t node = 0; node < graph.num_rows(); node += graph.num_rows() / 256 + 1) {
    if (starts[node] == starts[node + 1]) continue;
    for (const int64_t edge : {starts[node], starts[node + 1] - 1}) {
      far += std::abs(*graph.sources.at<int32_t>(edge) - node) >= distance;
      ++sampled;
    }
  }
  return far * 8 <= sampled;
}

// Gives the nodes [first, end) positions in that range, as subgraphs of 64 are grown breadth first,
// each beside the earlier ones. `first` is a multiple of 64.
void place_in_subgraphs(const InEdges& graph, int32_t first, int32_t end, int32_t* positions) {
  const int32_t num_nodes = end - first;
  const int64_t* starts = graph.starts.at<int64_t>() + first;
  const int32_t* sources = graph.sources.at<int32_t>();
  int32_t* const position = positions + first;
  std::fill_n(position, num_nodes, -1);
  std::vector<int32_t> order(num_nodes);
  std::vector<int64_t> next_edge(starts, starts + num_nodes);
  int32_t placed = 0, oldest_open = 0, lowest_free = 0;
  const auto place = [&](int32_t node) { position[node] = first + placed, order[placed++] = node; };
  const auto is_free = [&](int32_t node) {
    return node >= first && node < end && positions[node] < 0;
  };
  const auto place_a_source = [&](int32_t node) {
    int64_t& edge = next_edge[node];
    while (edge < starts[node + 1] && !is_free(sources[edge])) ++edge;
    if (edge == starts[node + 1]) return false;
    place(sources[edge++] - first);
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
}

}  // namespace

std::vector<int64_t> rows_in_order(int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<int64_t> rows_by_locality(const InEdges& graph, const View& targets, int threads) {
  std::vector<int64_t> rows = rows_in_order(targets.shape[0]);
  const int64_t count = std::ssize(rows), *ids = targets.at<int64_t>();
  if (count <= 64 || ids_are_local(graph, 64)) return rows;  // As in a batch of molecules.
  // Threads take ranges of ids where few edges leave them, as in a mesh that is numbered in order.
  const int64_t num_nodes = graph.num_rows();
  int64_t range = 64 * std::max<int64_t>(64, ceil_div<int64_t>(num_nodes, 64 * threads));
  if (!ids_are_local(graph, range / 32)) range = num_nodes;
  std::vector<int32_t> position(num_nodes);
  parallel_for(ceil_div(num_nodes, range), threads, [&](int64_t part, int) {
    place_in_subgraphs(graph, part * range, std::min(num_nodes, (part + 1) * range),
                       position.data());
  });
  std::vector<int64_t> cursor(graph.num_rows() / 64 + 2);
  for (int64_t row = 0; row < count; ++row) ++cursor[position[ids[row]] / 64 + 1];
  std::partial_sum(cursor.begin(), cursor.end(), cursor.begin());
  for (int64_t row = 0; row < count; ++row) rows[cursor[position[ids[row]] / 64]++] = row;
  return rows;
}

}  // namespace hopgt
