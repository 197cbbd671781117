// The distances that define the result: float64 sums in feature order, without FMA.
#pragma once

#include "cpu/knn/nearest.h"

namespace hopgt::knn {

// A graph of a problem with dense features. Points and queries are numbered from 0 within it.
class Graph {
 public:
  Graph(const Problem& problem, Segment segment, int threads);

  int64_t count(int64_t query) const { return problem.count(segment.y_begin + query); }

  // The point that `query` must not get, or -1.
  int64_t skipped(int64_t query) const { return problem.skip_self ? query : -1; }

  // For the cosine distance only.
  double point_norm(int64_t point) const { return point_norms_[point]; }
  double query_norm(int64_t query) const {
    return (problem.is_self ? point_norms_ : query_norms_)[query];
  }

  // The distances to `points[0 .. size)`, padded to whole vectors.
  void measure(int64_t query, const int32_t* points, int64_t size, double* distances) const;

  void write(int64_t query, Nearest& nearest) const {
    nearest.write(problem, segment.y_begin + query, segment.x_begin);
  }

  const Problem& problem;
  const Segment segment;
  const int64_t points, queries;

 private:
  std::vector<double> point_norms_, query_norms_;
};

}  // namespace hopgt::knn
