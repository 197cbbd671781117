// Orders the targets so that those which are searched together are close in the graph.
#pragma once

#include <vector>

#include "sets.h"

namespace hopgt {

std::vector<int64_t> rows_in_order(int64_t count);

// The rows of `targets`, arranged so that each 64 lie close together in the graph and so share most
// of their search.
std::vector<int64_t> rows_by_locality(const InEdges& graph, const View& targets, int threads);

}  // namespace hopgt
