// The search runs twice, to count and to fill, so that Python can allocate, or refuse, in between.
#pragma once

#include "sets.h"

namespace hopgt {

// Writes min(|S_k|, keep) into `counts`, which arrives zeroed.
void count_hops(InEdges graph, View targets, int64_t keep, View counts, int threads);

// A set larger than `keep` is cut to the members with the lowest random bits.
void fill_hops(InEdges graph, View targets, int64_t keep, int64_t seed, Sets sets, int threads);

// For each member of hop 1, the smallest type among its edges to the target.
void fill_relations(InEdges graph, View edge_type, View targets, Sets sets, View relations,
                    int threads);

}  // namespace hopgt
