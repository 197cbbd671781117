// The sets are counted and then filled, so that Python can allocate, or refuse, in between.
#pragma once

#include <memory>
#include <vector>

#include "sets.h"

namespace hopgt {

// What counting leaves for filling: sparse frontiers, which are cheaper to replay than to find
// again.
struct Trail {
  struct Step {
    int64_t first, rows, hop, size;  // `first` is a position in Trail::rows.
  };
  struct Task {
    bool complete = true;
    std::vector<Step> steps;
    std::vector<int32_t> nodes;
    std::vector<uint64_t> reached_by;
  };

  std::vector<int64_t> rows;  // In the order of the search.
  int64_t task_rows;
  std::vector<Task> tasks;
};

// Writes min(|S_k|, keep) into `counts`, which arrives zeroed.
std::unique_ptr<Trail> count_hops(InEdges graph, View targets, int64_t keep, View counts,
                                  int threads);

// A set larger than `keep` is cut to the members with the lowest random bits.
void fill_hops(InEdges graph, View targets, const Trail& trail, int64_t keep, int64_t seed,
               Sets sets, int threads);

// For each member of hop 1, the smallest type among its edges to the target.
void fill_relations(InEdges graph, View edge_type, View targets, Sets sets, View relations,
                    int threads);

}  // namespace hopgt
