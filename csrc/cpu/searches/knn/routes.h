// The routes (algorithms) of the neighbour search. All give the same result, and knn.cpp picks one.
// docs/knn.md says when each runs.
#pragma once

#include "cpu/searches/knn/exact.h"

namespace hopgt::knn {

// Scratch space for each thread that a route may use.
using Team = std::span<Nearest>;

// Integer tiles as a filter, and exact distances for what passes.
void search_filtered(const Graph& graph, Team team);

// Two routes that estimate in float32, which saves rounding the rows to integers. Each returns
// false, perhaps after writing some queries, if the features are outside the range of its margin.
bool suits_few_points(const Problem& problem, Segment segment, int64_t k);
bool search_few_points(const Graph& graph, Team team);
// It needs no `magnitude`, and gives false for features that are not finite.
bool suits_few_queries(const Problem& problem, Segment segment);
bool search_few_queries(const Problem& problem, Segment segment, Team team);

// A k-d tree, for distances that cannot overflow. It declines points that it would not prune.
bool try_search_tree(const Graph& graph, Team team);
// A radius prunes from the first box on, and needs the exact distances that the tree has anyway.
inline bool suits_tree_at_any_size(const Graph& graph) {
  return graph.problem.out_found && graph.problem.width <= 4 && graph.queries * 64 >= graph.points;
}

// An inverted index over all graphs. It declines dense features that it would not speed up.
bool try_search_sparse(const Problem& problem, Team team);

}  // namespace hopgt::knn
