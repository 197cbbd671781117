// The launchers of the neighbour search. hopgt/ops/searches/knn_cuda.py says how they fit together.
#pragma once

#include "../../knn.h"
#include "cuda/device.h"

namespace hopgt::cuda {

// Rows as the filter reads them: centred, scaled and rounded to int16, as on the CPU. All
// contiguous.
struct RoundedRows {
  // uint8 [steps of 32 features, rows, 64]. Each 8 features are 8 high bytes, then 8 low bytes.
  View bytes;
  View scales;  // float32 [rows, 2]: the value of one unit, and the squared norm.
  View norms;   // float64 [rows]: the exact norms, for the cosine distance only.
};

// Fills `x` and `y`, which are the same in a self-search. `centres` is float64 [graphs, width].
void knn_round(knn::Problem problem, View centres, RoundedRows x, RoundedRows y, Stream stream);

// Writes the edges of the queries from `first_query` on. Each has several lists, one for each part
// of its graph's points: `lists` is int64 [queries, parts, capacity, 2] and `sizes` is int32
// [queries, parts]. A list needs room for 2k + 64 points, or for 32 more than its graph has.
void knn_search(knn::Problem problem, RoundedRows x, RoundedRows y, int64_t first_query, View lists,
                View sizes, Stream stream);

}  // namespace hopgt::cuda
