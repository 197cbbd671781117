// For each query, the points that its filter has not ruled out.
#pragma once

#include "cpu/knn/quantized.h"

namespace hopgt::knn {

// The lists of the rows [first, first + size) of `queries`, which are numbered from 0 here. A list
// has room for about 2k points. When ties fill it, exact distances cut it back to k.
class Shortlists {
 public:
  Shortlists(const Graph& graph, const Quantized& queries, int64_t first, int64_t size);

  // A point with a larger estimate is no neighbour. Padded to whole tiles.
  const float* thresholds() const { return thresholds_.data(); }

  // Lowers a threshold as far as a quick look at `size` estimates, whole tiles of them, allows.
  void tighten(int64_t query, const float* estimates, int64_t size);

  int64_t capacity(int64_t query) const { return lists_[query].capacity; }

  void offer(int64_t query, int32_t point, float estimate, Nearest& scratch) {
    List& list = lists_[query];
    estimates_[list.start + list.size] = estimate;
    points_[list.start + list.size] = point;
    list.size += estimate <= thresholds_[query];
    if (list.size >= list.capacity) [[unlikely]]
      make_room(query, scratch);
  }

  // `tighten`, then `offer` for each. It is the faster way where many will pass.
  void offer_row(int64_t query, const float* estimates, const int32_t* ids, int size,
                 Nearest& scratch);

  // Takes over what another thread has found for the same query.
  void merge(int64_t query, const Shortlists& other, Nearest& scratch);

  // Writes the query's edges.
  void finish(int64_t query, Nearest& scratch);

 private:
  struct List {
    int64_t start;
    int32_t size, capacity, k;
    float norm;
  };

  int32_t id(int64_t query) const { return queries_.id(first_ + query); }
  void lower_threshold(int64_t query, float kth_estimate);
  void shrink(int64_t query, int64_t tolerance);
  void settle(int64_t query, Nearest& nearest, double* distances) const;
  void write_by_estimates(int64_t query, Nearest& scratch) const;
  void make_room(int64_t query, Nearest& scratch);

  const Graph& graph_;
  const Quantized& queries_;
  const Margin margin_;
  const int64_t first_;
  std::vector<List> lists_;
  std::vector<float> thresholds_;
  std::unique_ptr<float[]> estimates_;
  std::unique_ptr<int32_t[]> points_;
};

}  // namespace hopgt::knn
