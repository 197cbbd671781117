// The hop partition, in two passes: count the sets, then fill them. In between, Python allocates
// the result, or raises if it is too large.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "cpu/searches/hop_partition/graph.h"
#include "cpu/searches/hop_partition/subgraph.h"

namespace hopgt {

// Sets in their final form. Keeping them spares a second search.
struct KeptSets {
  int64_t nbytes() const { return 4 * members.capacity() + 8 * bitmaps.capacity(); }

  std::vector<int32_t> members;
  std::vector<uint64_t> bitmaps;
};

// What counting leaves for filling: how each task's targets are best searched.
struct Trail {
  enum class Route { kAlone, kInSubgraphs, kTogether };
  struct Task {
    Route route = Route::kTogether;
    std::vector<Subgraph> subgraphs;  // Empty where they would take too much memory to keep.
    KeptSets kept;
  };

  std::span<const int64_t> rows_of(int64_t task) const {
    const auto rest = std::span(rows).subspan(task * task_rows);
    return rest.first(std::min<size_t>(rest.size(), task_rows));
  }

  std::vector<int64_t> rows;  // In the order of the search.
  int64_t task_rows;
  std::vector<Task> tasks;
};

struct HopSearch {
  HopGraph graph;
  int64_t num_hops, keep, seed;  // A set larger than `keep` keeps the lowest random bits.
  View targets, counts, starts;  // Of the last count. The caller keeps them alive.
  Trail trail;
};

// For any of `targets`, or for any node if that is None.
std::unique_ptr<HopSearch> prepare_hops(View edge_index, int64_t num_nodes, View targets,
                                        int64_t num_hops, int64_t keep, int64_t seed, bool with_ids,
                                        int threads);

// Writes `counts` and `starts`, and gives the numbers of listed members and of bitmaps.
std::pair<int64_t, int64_t> count_hops(HopSearch& search, View targets, View counts, View starts,
                                       int threads);

void fill_hops(const HopSearch& search, View members, View bitmaps, int threads);

// For each member of hop 1, the smallest type among its edges to the target.
void fill_relations(const HopSearch& search, View members, View edge_type, View relations,
                    int threads);

}  // namespace hopgt
