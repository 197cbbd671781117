// Cheap preparation for the filter: a centre for the points, and dropping duplicates. It changes
// the time taken, never the result.
#pragma once

#include <numeric>

#include "cpu/searches/knn/exact.h"

namespace hopgt::knn {

inline std::vector<int32_t> all_rows(int64_t size) {
  std::vector<int32_t> rows(size);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<double> typical_point(const Graph& graph);

// Of equal rows, only the first k + 1 can be anyone's neighbours. `points` ascend.
void drop_surplus_duplicates(const Graph& graph, std::vector<int32_t>& points);

}  // namespace hopgt::knn
