#include "cpu/searches/knn/nearest.h"

#include <numeric>

#include "cpu/searches/knn/ranks.h"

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

// The same for long lists, by two digits of where each distance lies in their range.
void Nearest::sort_by_digits() {
  constexpr int kBits = 10, kDigits = 1 << kBits;
  const int64_t size = size_;
  const auto bits = [distances = distances_.data()](int64_t i) {
    return std::max<int64_t>(std::bit_cast<int64_t>(distances[i]), 0);
  };
  int64_t lowest = INT64_MAX, highest = 0;
  for (int64_t i = 0; i < size; ++i) {
    lowest = std::min(lowest, bits(i) ? bits(i) : INT64_MAX);  // A zero would stretch the range.
    highest = std::max(highest, bits(i));
  }
  const int range_bits = std::bit_width<uint64_t>(std::max<int64_t>(highest - lowest, 0));
  const int shift = std::max(range_bits - 2 * kBits, 0);
  keys_.resize(std::max<size_t>(keys_.size(), 2 * size));
  uint64_t *const keys = keys_.data(), *const by_low = keys + size;
  uint32_t low[kDigits] = {}, high[kDigits] = {};
  for (int64_t i = 0; i < size; ++i) {
    const uint64_t digits = std::max<int64_t>(bits(i) - lowest, 0) >> shift;
    keys[i] = digits << 32 | i;
    ++low[digits % kDigits], ++high[digits / kDigits];
  }
  std::exclusive_scan(low, low + kDigits, low, 0u);
  std::exclusive_scan(high, high + kDigits, high, 0u);
  for (int64_t i = 0; i < size; ++i) by_low[low[(keys[i] >> 32) % kDigits]++] = keys[i];
  for (int64_t i = 0; i < size; ++i) keys[high[(by_low[i] >> 32) / kDigits]++] = by_low[i];
  Neighbor* const sorted = sorted_.data();
  for (int64_t rank = 0; rank < size; ++rank) {
    const uint32_t place = static_cast<uint32_t>(keys[rank]);
    sorted[rank] = {distances_[place], indices_[place]};
  }
  for (int64_t begin = 0, end; begin < std::min(size, k_); begin = end) {
    for (end = begin + 1; end < size && keys[end] >> 32 == keys[begin] >> 32;) ++end;
    if (end - begin > 1) std::sort(sorted + begin, sorted + end);
  }
}

std::span<const Neighbor> Nearest::trim() {
  const int64_t kept = std::min(size_, k_);
  Neighbor* const sorted = sorted_.data();
  if (size_ <= kMostCounted) {
    sort_by_counting();
  } else {
    sort_by_digits();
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
  std::span<const Neighbor> best = trim();
  if (problem.out_found) {
    while (!best.empty() && best.back().distance >= problem.reach)
      best = best.first(best.size() - 1);
    *problem.out_found.at<int64_t>(query) = best.size();
  }
  const auto point = [best](int64_t rank) { return best[rank].index; };
  write_edges(problem, query, best.size(), first_point, point);
  if (!problem.out_distances) return;
  int64_t edge = *problem.starts.at<int64_t>(query);
  for (const Neighbor& point : best) problem.write_distance(edge++, point.distance);
}

}  // namespace hopgt::knn
