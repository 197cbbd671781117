// Exact K nearest neighbours.
#pragma once

#include <vector>

#include "../../../knn.h"

namespace hopgt::knn {

// Points, padded to whole tiles, are numbered with int32.
constexpr int64_t kMostRows = (int64_t{1} << 31) - (1 << 10);

// For dense features, `magnitude` may be NaN. It is then found here, the result says whether they
// are finite, and a half type may stand in for float32.
bool search(Problem problem, int threads);

// `plan_search` of hopgt/ops/searches/knn_inputs.py, for sorted batches and one k.
class SortedPlan {
 public:
  // Both batches or neither are None. Else they have one integer dtype, and are contiguous.
  SortedPlan(int64_t points, int64_t queries, const View& batch_x, const View& batch_y,
             int64_t highest_graph, int64_t k, bool skip_self);

  // Zero unless the batches ascend, from 0 or more to at most `highest_graph`.
  int64_t edges() const { return edges_; }

  // `y` is None for a self-search. Gives false unless the features are finite.
  bool search(const View& x, const View& y, bool cosine, bool flip, const View& edges,
              const View& distances, int threads) const;

 private:
  int64_t neighbors(Segment graph) const;

  const int64_t k_;
  const bool skip_self_;
  std::vector<Segment> graphs_;
  int64_t edges_ = 0;
};

}  // namespace hopgt::knn
