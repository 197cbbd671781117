// Quick looks at a graph that keep the filter sharp. They change the time taken, never the result.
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

struct Cluster {
  std::vector<double> centre;
  std::vector<int32_t> queries;
};

// The filter's margin grows with a query's distance from the centre. If the queries lie in a few
// tight groups far from `centre`, this gives each its own. Otherwise it is empty.
std::vector<Cluster> far_clusters(const Graph& graph, const std::vector<double>& centre);

// Moves the `count` points that are nearest to `query` to the front.
void put_nearest_first(const Graph& graph, int64_t query, int64_t count,
                       std::vector<int32_t>& points);

}  // namespace hopgt::knn
