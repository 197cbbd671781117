#pragma once

#include "sets.h"

namespace hopgt {

// A stable counting sort of int64 [2, E] edges by destination.
void group_edges(View edge_index, InEdges grouped, int threads);

}  // namespace hopgt
