#include "cpu/knn/nearest.h"

namespace hopgt::knn {
namespace {

// Counting takes size² / lanes steps, none of which branches. Up to here it beats std::sort.
constexpr int kMostCounted = 32 * kFloats;

// The number of smaller keys, for `Vectors` vectors of keys from `first` on.
template <int Vectors>
void count_smaller(const int32_t* keys, int size, int first, int32_t* ranks) {
  Ints own[Vectors], smaller[Vectors] = {};
  for (int v = 0; v < Vectors; ++v) own[v] = load<Ints>(keys + first + v * kFloats);
  for (int other = 0; other < size; ++other) {
    for (int v = 0; v < Vectors; ++v) smaller[v] -= (keys[other] - own[v]) >> 31;
  }
  for (int v = 0; v < Vectors; ++v) store(ranks + first + v * kFloats, smaller[v]);
}

}  // namespace

// Sorts by the leading bits of the distance, and then exactly wherever those are equal.
void Nearest::sort_by_counting() {
  constexpr int kStep = 2 * kFloats;
  using Singles = simd::Vec<float, kDoubles>;
  const int size = static_cast<int>(size_), position_bits = std::bit_ceil<unsigned>(size) - 1;
  alignas(64) float rounded[kMostCounted];
  alignas(64) int32_t keys[kMostCounted], ranks[kMostCounted], sorted_keys[kMostCounted];
  const int padded = round_up(size, kStep);
  for (int i = 0; i < padded; i += kDoubles) {
    store(rounded + i, __builtin_convertvector(load<Doubles>(&distances_[i]), Singles));
  }
  for (int i = 0; i < padded; i += kFloats) {
    const Ints leading = simd::max((Ints)load<Floats>(rounded + i), Ints{}) & ~position_bits;
    store(keys + i, leading | (simd::iota<Ints>() + i));
  }
  for (int first = 0; first < size; first += kStep) count_smaller<2>(keys, size, first, ranks);
  for (int i = 0; i < size; ++i) {
    sorted_[ranks[i]] = {distances_[i], indices_[i]};
    sorted_keys[ranks[i]] = keys[i] | position_bits;
  }
  for (int begin = 0, end; begin < std::min(size_, k_); begin = end) {
    for (end = begin + 1; end < size && sorted_keys[end] == sorted_keys[begin];) ++end;
    if (end > begin + 1) std::sort(&sorted_[begin], &sorted_[end]);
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
  const int64_t start = *problem.starts.at<int64_t>(query), count = size_;
  int64_t* const neighbors = problem.out_neighbors.at<int64_t>(start);
  const int64_t id = problem.y_ids ? *problem.y_ids.at<int64_t>(query) : query;
  std::fill_n(problem.out_queries.at<int64_t>(start), count, id);
  for (int64_t i = 0; i < count; ++i) neighbors[i] = first_point + indices_[i];
  if (problem.x_ids) {
    for (int64_t i = 0; i < count; ++i) neighbors[i] = *problem.x_ids.at<int64_t>(neighbors[i]);
  }
  if (problem.out_distances) {
    for (int64_t i = 0; i < count; ++i) problem.write_distance(start + i, best[i].distance);
  }
}

}  // namespace hopgt::knn
