// The host functions that launch the hop partition's kernels.
// hopgt/ops/searches/hop_partition_cuda.py calls them.
#pragma once

#include "cuda/device.h"
#include "sets.h"

namespace hopgt::cuda {

// Without `sets.starts`, a search writes min(|S_k|, keep) into `sets.counts`. With it, a search
// fills the sets with their `keep` lowest-hashing members. Counts and bitmaps arrive zeroed.
struct HopSearch {
  InEdges graph;
  View targets;
  int64_t keep, seed;
  Sets sets;
};

// Adds each node's number of in-edges to `degrees`.
void count_in_edges(View edge_index, View degrees, Stream stream);

// `graph.starts` arrives holding the end of each row. The order within a row is arbitrary.
void place_in_edges(View edge_index, InEdges graph, Stream stream);

// Searches from each of `rows` on its own, in shared memory. Skips those marked `too_large`, and
// marks those that reach more than `capacity` nodes, a power of two, or follow too many edges.
void search_each(HopSearch search, View rows, int capacity, View too_large, Stream stream);

// Searches from up to 32 of `rows` at once. `workspace` is int32 [blocks, workspace_words].
void search_together(HopSearch search, View rows, View workspace, Stream stream);
int64_t workspace_words(int64_t num_nodes);

// Lowers the entry of each member of hop 1 to the smallest type among its edges to the target.
// A row's entries begin at `offsets[row]`.
void fill_relations(HopSearch search, View edge_type, View offsets, View relations, Stream stream);

}  // namespace hopgt::cuda
