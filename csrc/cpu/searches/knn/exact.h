// The distances that define the result: float64 sums in feature order, without FMA.
#pragma once

#include "cpu/searches/knn/nearest.h"

namespace hopgt::knn {

enum class Side { kPoints, kQueries };

// A graph of a problem with dense features. Points and queries are numbered from 0 within it.
class Graph {
 public:
  // Without `keeps_norms`, only `measure` may be used on the points, and finds their norms anew.
  // The points may then have a half type.
  Graph(const Problem& problem, Segment segment, int threads, bool keeps_norms = true);

  int64_t count(int64_t query) const { return problem.count(segment.y_begin + query); }

  int64_t most_neighbors() const { return problem.most_neighbors(segment); }

  // The point that `query` must not get, or -1.
  int64_t skipped(int64_t query) const { return problem.skip_self ? query : -1; }

  template <class Real>
  const Real* row(Side side, int64_t index) const {
    return side == Side::kPoints ? problem.x.values.at<Real>(segment.x_begin + index)
                                 : problem.y.values.at<Real>(segment.y_begin + index);
  }

  // What a row is multiplied by to give its position: for the cosine distance, a unit vector.
  double normalizer(Side side, int64_t index) const {
    return problem.cosine ? knn::normalizer(norm(side, index)) : 1;
  }

  void position(Side side, int64_t index, double* out) const;

  // The distances to `points[0 .. size)`, padded to whole vectors.
  void measure(int64_t query, const int32_t* points, int64_t size, double* distances) const;

  // Adds up to Nearest::kBurst points at their exact distances.
  void offer(int64_t query, const int32_t* points, int size, Nearest& nearest) const;

  // Offers the points in [begin, end) at their exact distances.
  void scan(int64_t query, int64_t begin, int64_t end, Nearest& nearest) const;

  void write(int64_t query, Nearest& nearest) const {
    nearest.write(problem, segment.y_begin + query, segment.x_begin);
  }

  // Whether the query needs no search: it wants no neighbours, or all points tie for its cosine.
  bool is_trivial(int64_t query) const {
    return count(query) == 0 || normalizer(Side::kQueries, query) == 0;
  }

  bool write_if_trivial(int64_t query, Nearest& scratch) const {
    if (!is_trivial(query)) return false;
    if (count(query) == 0) return true;
    scratch.reset(count(query));
    scan(query, 0, std::min(count(query) + 1, points), scratch);
    write(query, scratch);
    return true;
  }

  const Problem& problem;
  const Segment segment;
  const int64_t points, queries;

 private:
  double norm(Side side, int64_t index) const {
    return (side == Side::kPoints || problem.is_self ? point_norms_ : query_norms_)[index];
  }

  std::vector<double> point_norms_, query_norms_;
};

}  // namespace hopgt::knn
