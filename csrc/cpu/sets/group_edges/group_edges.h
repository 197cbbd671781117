// Sorts edges by destination, into CSR form.
#pragma once

#include "sets.h"

namespace hopgt {

// A stable counting sort of int64 [2, E] edges by destination.
void group_edges(View edge_index, InEdges grouped, int threads);

// The same, and each row's number of edges. Gives false if an index is out of range.
bool edge_sets(View edge_index, int64_t num_nodes, View counts, InEdges grouped, int threads);

}  // namespace hopgt
