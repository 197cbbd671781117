// Exact K nearest neighbours.
#pragma once

#include "../../../knn.h"

namespace hopgt::knn {

// Points, padded to whole tiles, are numbered with int32.
constexpr int64_t kMostRows = (int64_t{1} << 31) - (1 << 10);

// For dense features, `magnitude` may be NaN. It is then found here, the result says whether they
// are finite, and a half type may stand in for float32.
bool search(Problem problem, int threads);

// Writes the lists of a radius search as edges. Query i's begin at `neighbors[starts[i]]`, and end
// at the edge `ends[i]`.
void join_lists(View neighbors, View starts, View ends, View queries, View points, int threads);

}  // namespace hopgt::knn
