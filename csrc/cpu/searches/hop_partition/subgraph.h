// The route "subgraphs": everything that 64 nearby targets reach is renumbered as a small graph. A
// hop is then one branch-free pass over its edges, with a bit per target for each node.
#pragma once

#include <span>
#include <vector>

#include "cpu/searches/hop_partition/sorter.h"
#include "sets.h"

namespace hopgt {

// Nodes have places, in the order in which the targets reach them. Place 0 is unused.
struct Subgraph {
  static constexpr int kTargets = 64;
  using Place = uint16_t;
  struct Edge {
    Place source, destination;
  };
  struct Level {
    int32_t places, edges;  // How many lie within its distance, and how many lead into those.
  };

  int64_t nbytes() const { return sizeof(Subgraph) + 6 * nodes.size() + 4 * edges.size(); }

  std::span<const int64_t> rows;
  int32_t targets[kTargets];
  Place target_places[kTargets];
  std::vector<Level> levels;  // One for each hop from 0.
  std::vector<Edge> edges;
  std::vector<int32_t> nodes;  // Ascending.
  std::vector<Place> places;   // Of `nodes`.
};

// One thread's workspace.
class SubgraphSearch {
 public:
  // `graph.sources` must be padded.
  explicit SubgraphSearch(const InEdges& graph);

  // Gives false if the targets reach too much.
  bool cut_out(const int64_t* targets, std::span<const int64_t> rows, int64_t num_hops,
               Subgraph& subgraph);

  // Writes the rows of `counts`, which must be zero.
  void count(const Subgraph& subgraph, int64_t keep, const View& counts);

  // Finds all sets, for `members`.
  void list(const Subgraph& subgraph);

  // A set of the subgraph's `row`, ascending. The next hop's follows it, and padding the last.
  std::span<int32_t> members(int row, int64_t hop) const {
    const int32_t* const bounds = &list_bounds_[hop * Subgraph::kTargets + row];
    return {lists_.get() + bounds[0], lists_.get() + bounds[Subgraph::kTargets]};
  }

 private:
  int32_t place_sources(int32_t first, int32_t end, int32_t size);
  void for_each_hop(const Subgraph& subgraph, auto visit);
  void append_frontier(const Subgraph& subgraph, const uint64_t* words, int32_t* ends);

  const int64_t* starts_;
  const int32_t* sources_;
  int64_t most_edges_;
  ZeroedArray<Subgraph::Place> place_of_;  // All zero between calls.
  std::unique_ptr<int32_t[]> nodes_, edge_sources_, edge_destinations_;
  NodeSorter sorter_;
  std::vector<uint64_t> words_;
  std::vector<int32_t> frontier_, list_bounds_;
  std::unique_ptr<int32_t[]> lists_;
  int64_t list_stride_ = 0;
};

}  // namespace hopgt
