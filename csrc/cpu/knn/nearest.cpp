#include "cpu/knn/nearest.h"

#include "cpu/knn/ranks.h"

namespace hopgt::knn {

// Sorts by the leading bits of the distance, and then exactly wherever those are equal.
void Nearest::sort_by_counting() {
  const int size = static_cast<int>(size_);
  if (size <= 0) return;
  alignas(64) float rounded[kMostCounted];
  for (int first = 0; first < size; first += kFloats) {
    const auto distances = load<simd::Vec<double, kFloats>>(&distances_[first]);
    store(rounded + first, __builtin_convertvector(distances, Floats));
  }
  const RoughOrder order(rounded, size);
  Neighbor* const sorted = sorted_.data();
  for (int rank = 0; rank < size; ++rank) {
    sorted[rank] = {distances_[order.place(rank)], indices_[order.place(rank)]};
  }
  unsigned any_equal = 0;
  for (int rank = 0; rank < size; rank += kFloats) {
    const unsigned equal = at_most(order.lowers(rank + 1), order.lowers(rank));
    any_equal |= equal & ((1 << std::min(size - 1 - rank, kFloats)) - 1);
  }
  for (int begin = 0, end; any_equal && begin < std::min(size_, k_); begin = end) {
    for (end = begin + 1; end < size && order.lower(end) == order.lower(begin);) ++end;
    std::sort(&sorted_[begin], &sorted_[end]);
  }
}

std::span<const Neighbor> Nearest::trim() {
  const int64_t kept = std::min(size_, k_);
  Neighbor* const sorted = sorted_.data();
  if (size_ <= kMostCounted) {
    sort_by_counting();
  } else {
    for (int64_t i = 0; i < size_; ++i) sorted[i] = {distances_[i], indices_[i]};
    std::nth_element(sorted, sorted + kept, sorted + size_);
    std::sort(sorted, sorted + kept);
  }
  for (int64_t i = 0; i < kept; ++i) {
    distances_[i] = sorted[i].distance;
    indices_[i] = sorted[i].index;
  }
  size_ = kept;
  limit_ = 2 * k_ + 8;
  if (kept == k_) bound_ = sorted[kept - 1];
  return {sorted, static_cast<size_t>(kept)};
}

void Nearest::write(const Problem& problem, int64_t query, int64_t first_point) {
  const std::span<const Neighbor> best = trim();
  write_edges(problem, query, first_point, indices_.data());
  if (!problem.out_distances) return;
  int64_t edge = *problem.starts.at<int64_t>(query);
  for (const Neighbor& point : best) problem.write_distance(edge++, point.distance);
}

void write_edges(const Problem& problem, int64_t query, int64_t first_point,
                 const int64_t* points) {
  const int64_t start = *problem.starts.at<int64_t>(query), count = problem.count(query);
  int64_t* const neighbors = problem.out_neighbors.at<int64_t>(start);
  std::fill_n(problem.out_queries.at<int64_t>(start), count, original_row(problem.y_ids, query));
  const View ids = problem.x_ids;  // A copy, which the stores cannot alias.
  for (int64_t i = 0; i < count; ++i) neighbors[i] = original_row(ids, first_point + points[i]);
}

}  // namespace hopgt::knn
