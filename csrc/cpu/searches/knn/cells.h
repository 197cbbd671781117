// Clusters the points into cells, so that a query can skip the cells that are too far away.
#pragma once

#include "cpu/searches/knn/routes.h"

namespace hopgt::knn {

// A position times the filter's scale, at which no square overflows or matters once it underflows.
using ScaledPosition = std::vector<double>;

ScaledPosition scaled_position(const Graph& graph, Side side, int64_t row);
double distance_between(const ScaledPosition& a, const ScaledPosition& b);

struct Cell {
  std::vector<int32_t> points, queries;  // Ascending.
  std::vector<double> origin;            // A position among its rows.
  ScaledPosition centre;                 // Of a ball around its points.
  double radius = 0;

  // No point of the cell is nearer than this to what lies at `distance` from its centre.
  double lower_bound(double distance) const { return distance * (1 - 0x1p-20) - radius; }
};

// Puts `points` and all queries into cells. Gives none if a trial shows that few would be skipped.
std::vector<Cell> find_cells(const Graph& graph, std::span<const int32_t> points,
                             const std::vector<double>& origin, int threads);

}  // namespace hopgt::knn
