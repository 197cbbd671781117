// For each query, the points whose estimated distances have not ruled them out.
#pragma once

#include "cpu/searches/knn/exact.h"

namespace hopgt::knn {

// The register tile. Estimates come in whole tiles.
constexpr int kTileRows = 4, kTileVectors = simd::kRegisters / 8;
constexpr int kTileColumns = kTileVectors * kFloats;
constexpr int64_t kLargestBlock = 1024;  // Of estimates for one query.

// The places of the estimates that are within `threshold`, or within their own of `thresholds`.
template <bool Mutual>
int find_hits(const float* estimates, int size, float threshold, const float* thresholds,
              int32_t* hits) {
  int count = 0;
  Ints places = simd::iota<Ints>();
#pragma GCC unroll 2
  for (int i = 0; i < size; i += kFloats, places += kFloats) {
    Floats limit = splat<Floats>(threshold);
    if constexpr (Mutual) limit = simd::max(limit, load<Floats>(thresholds + i));
    count += store_chosen(hits + count, places, at_most(load<Floats>(estimates + i), limit));
  }
  return count;
}

// The lists of the queries `ids`, which are numbered by their places here. A list has room for
// about 2k points. When ties fill it, exact distances cut it back to k.
class Shortlists {
 public:
  // `squared_norms` are those that `margin` needs, if any.
  Shortlists(const Graph& graph, std::span<const int32_t> ids, Margin margin,
             const float* squared_norms = nullptr);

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

  // `offer` for each of at most kLargestBlock estimates.
  void offer_block(int64_t query, const float* estimates, const int32_t* ids, int size,
                   Nearest& scratch);

  // Writes the query's edges.
  void finish(int64_t query, Nearest& scratch);

  // The same for all queries, where each thread has its lists of a share of the points.
  static void finish_all(std::span<Shortlists> lists, std::span<Nearest> team);

 private:
  struct List {
    int64_t start;
    int32_t size, capacity, k;
    float norm;
  };

  int32_t id(int64_t query) const { return ids_[query]; }
  void offer_row(int64_t query, const float* estimates, const int32_t* ids, int size,
                 Nearest& scratch);
  void lower_threshold(int64_t query, float kth_estimate);
  void shrink(int64_t query, int64_t tolerance);
  void settle(int64_t query, Nearest& nearest, double* distances) const;
  void write_by_estimates(int64_t query, Nearest& scratch);
  void make_room(int64_t query, Nearest& scratch);

  const Graph& graph_;
  const std::span<const int32_t> ids_;
  const Margin margin_;
  const bool are_rounded_;  // Whether the estimates are those of rows rounded to integers.
  std::vector<List> lists_;
  std::vector<float> thresholds_;
  std::unique_ptr<float[]> estimates_;
  std::unique_ptr<int32_t[]> points_;
};

}  // namespace hopgt::knn
