#include "cpu/knn/shortlists.h"

namespace hopgt::knn {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

// A number with at least k of the values at or below it, and no more than k + tolerance unless
// they tie. kLargest if fewer than k are finite. `size` is a multiple of kFloats.
float kth_bound(const float* values, int64_t size, int64_t k, int64_t tolerance) {
  Floats lowest = splat<Floats>(kLargest), highest = {};
  int64_t finite = 0;
  for (int64_t i = 0; i < size; i += kFloats) {
    const Floats value = load<Floats>(values + i);
    lowest = simd::min(lowest, value);
    highest = simd::max(highest, value <= kLargest ? value : Floats{});
    finite += std::popcount(at_most(value, splat<Floats>(kLargest)));
  }
  if (finite < k) return kLargest;
  // Bisecting the bit patterns takes few steps at any scale. Their last bits are only noise.
  int32_t low = std::max(std::bit_cast<int32_t>(reduce_min(lowest)), 0);
  int32_t high = std::max(std::bit_cast<int32_t>(simd::reduce_max(highest)), 0);
  if (k == 1) return std::bit_cast<float>(low);
  for (int64_t below_high = finite; below_high > k + tolerance && high - low > 64;) {
    const int32_t middle = low + (high - low) / 2;
    int64_t below = 0;
    for (int64_t i = 0; i < size; i += kFloats) {
      below += std::popcount(at_most(load<Floats>(values + i), (Floats)splat<Ints>(middle)));
    }
    const int32_t enough = -(below >= k);  // A branch would be mispredicted half the time.
    high += (middle - high) & enough;
    low += (middle - low) & ~enough;
    below_high += (below - below_high) & enough;
  }
  return std::bit_cast<float>(high);
}

}  // namespace

Shortlists::Shortlists(const Graph& graph, const Quantized& queries, int64_t first, int64_t size)
    : graph_(graph),
      queries_(queries),
      margin_(Quantized::margin(graph.problem)),
      first_(first),
      lists_(size),
      thresholds_(round_up(size, kTileColumns), -kInfinity<float>) {
  int64_t total = 0;
  for (int64_t query = 0; query < size; ++query) {
    const int64_t k = graph.count(first + query);
    const int64_t capacity = round_up(std::min(2 * k + 32, graph.points + 1), kFloats);
    lists_[query] = {total, 0, static_cast<int32_t>(capacity)};
    total += capacity + kFloats;
    if (k > 0) thresholds_[query] = kLargest;
  }
  estimates_ = allocate<float>(total);
  points_ = allocate<int32_t>(total);
}

void Shortlists::lower_threshold(int64_t query, float kth_estimate) {
  const float threshold = margin_.widen(kth_estimate, queries_.norm(first_ + query));
  thresholds_[query] = std::min(thresholds_[query], threshold);
}

// The k-th smallest of some groups' minima is at least the k-th smallest of all.
void Shortlists::tighten(int64_t query, const float* estimates, int64_t size) {
  constexpr int64_t kMostGroups = 1024;
  const int64_t k = graph_.count(first_ + query);
  const int64_t groups = std::min({round_up(3 * k, kFloats), size, kMostGroups});
  if (k == 0 || k > groups) return;
  alignas(64) float minima[kMostGroups];
  for (int64_t group = 0; group < groups; group += kFloats) {
    Floats lowest = load<Floats>(estimates + group);
    for (int64_t i = group + groups; i < size; i += groups) {
      lowest = simd::min(lowest, load<Floats>(estimates + i));
    }
    store(minima + group, lowest);
  }
  lower_threshold(query, kth_bound(minima, groups, k, k / 8));
}

void Shortlists::shrink(int64_t query, int64_t tolerance) {
  List& list = lists_[query];
  float* const estimates = &estimates_[list.start];
  int32_t* const points = &points_[list.start];
  store(estimates + list.size, splat<Floats>(kInfinity<float>));
  const int64_t padded = round_up(list.size, kFloats);
  lower_threshold(query, kth_bound(estimates, padded, graph_.count(first_ + query), tolerance));
  const Floats threshold = splat<Floats>(thresholds_[query]);
  int32_t kept = 0;
  for (int64_t i = 0; i < padded; i += kFloats) {
    const Floats values = load<Floats>(estimates + i);
    const unsigned chosen = at_most(values, threshold);
    store_chosen(points + kept, load<Ints>(points + i), chosen);
    kept += store_chosen(estimates + kept, values, chosen);
  }
  list.size = kept;
}

// Gives `nearest` the exact distances, and keeps them in `distances` if that is not null.
void Shortlists::settle(int64_t query, Nearest& nearest, double* distances) const {
  const List& list = lists_[query];
  nearest.reset(graph_.count(first_ + query));
  double burst[Nearest::kBurst];
  for (int64_t first = 0; first < list.size; first += Nearest::kBurst) {
    const int32_t* const points = &points_[list.start + first];
    const int64_t size = std::min<int64_t>(Nearest::kBurst, list.size - first);
    double* const out = distances ? distances + first : burst;
    graph_.measure(first_ + query, points, size, out);
    for (int64_t i = 0; i < size; ++i) nearest.add({out[i], points[i]});
  }
}

void Shortlists::make_room(int64_t query, Nearest& scratch) {
  const int64_t k = graph_.count(first_ + query);
  shrink(query, k / 8);
  List& list = lists_[query];
  if (list.capacity - list.size > (list.capacity - k) / 4) return;
  const auto distances = allocate<double>(list.capacity);
  settle(query, scratch, distances.get());
  const Neighbor last = scratch.trim().back();
  int32_t kept = 0;
  for (int64_t i = 0; i < list.size; ++i) {
    const int32_t point = points_[list.start + i];
    points_[list.start + kept] = point;
    estimates_[list.start + kept] = estimates_[list.start + i];
    kept += !(last < Neighbor{distances[i], point});
  }
  list.size = kept;
}

void Shortlists::finish(int64_t query, Nearest& scratch) {
  if (graph_.count(first_ + query) == 0) return;
  shrink(query, 0);
  settle(query, scratch, nullptr);
  graph_.write(first_ + query, scratch);
}

}  // namespace hopgt::knn
