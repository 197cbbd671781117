// The k best of a stream of exact distances, by (distance, index).
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/searches/knn/knn.h"
#include "cpu/searches/knn/types.h"

namespace hopgt::knn {

struct Neighbor {
  double distance;
  int64_t index;

  bool operator<(const Neighbor& other) const {
    return (distance < other.distance) | ((distance == other.distance) & (index < other.index));
  }
};

// Writes `count` edges of `query`. Its neighbours `point(rank)` count from the row `first_point`.
HOPGT_INLINE void write_edges(const Problem& problem, int64_t query, int64_t count,
                              int64_t first_point, auto point) {
  const int64_t start = problem.starts.at<int64_t>()[query], *ids = problem.x_ids.at<int64_t>();
  int64_t* const neighbors = problem.out_neighbors.at<int64_t>() + start;
  for (int64_t rank = 0; rank < count; ++rank) {
    const int64_t row = first_point + point(rank);
    neighbors[rank] = ids ? ids[row] : row;
  }
  if (!problem.out_queries) return;
  std::fill_n(problem.out_queries.at<int64_t>() + start, count, original_row(problem.y_ids, query));
}

// Aligned so that the objects of two threads share no cache line.
class alignas(64) Nearest {
 public:
  // How many points may be added between two calls of `trim_if_full`.
  static constexpr int kBurst = 64;

  void reset(int64_t k, Neighbor bound = {kInfinity<double>, INT64_MAX}) {
    k_ = limit_ = k;
    size_ = 0;
    bound_ = bound;
    const size_t capacity = 2 * k + 3 * kBurst;
    if (sorted_.size() >= capacity) return;
    distances_.resize(capacity);
    indices_.resize(capacity);
    sorted_.resize(capacity);
  }

  // A point that ranks after this one is not among the best.
  const Neighbor& bound() const { return bound_; }

  void add(Neighbor point) {
    distances_[size_] = point.distance;
    indices_[size_] = point.index;
    size_ += point < bound_;
  }

  template <int Vectors>
  void add(const Doubles* distances, const Longs (&indices)[Vectors]) {
    const Doubles bound = splat<Doubles>(bound_.distance);
    double* const to_distances = distances_.data();
    int64_t *const to_indices = indices_.data(), size = size_;
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
      const unsigned chosen = at_most(distances[v], bound);
      store_chosen(to_distances + size, distances[v], chosen);
      size += store_chosen(to_indices + size, indices[v], chosen);
    }
    size_ = size;
  }

  void trim_if_full() {
    if (size_ >= limit_) trim();
  }

  void offer(Neighbor point) {
    add(point);
    trim_if_full();
  }

  // Drops all but the k best, and gives those in order until the next call.
  std::span<const Neighbor> trim();

  // `write_edges` for the k best, and their distances.
  void write(const Problem& problem, int64_t query, int64_t first_point);

 private:
  void sort_by_counting();
  void sort_by_digits();

  int64_t k_, size_, limit_;
  Neighbor bound_;
  std::vector<double> distances_;
  std::vector<int64_t> indices_;
  std::vector<Neighbor> sorted_;
  std::vector<uint64_t> keys_;
};

}  // namespace hopgt::knn
