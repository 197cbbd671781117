#include "cpu/searches/knn/shortlists.h"

#include "cpu/parallel.h"
#include "cpu/searches/knn/ranks.h"
#include "cpu/searches/knn/rows.h"

namespace hopgt::knn {
namespace {

// Puts the k nearest of `points` first, in order. A point whose estimate is more than the margin
// from all others has its rank already. `sort` orders the rest among their own places.
void sort_first(int k, int32_t* points, const float* estimates, int size, const Margin& margin,
                float norm, auto sort) {
  const RoughOrder order(estimates, size);
  const float kth = order.upper(k - 1), threshold = margin.widen(kth, norm);
  const float widest = threshold - kth;  // The margin is no wider at smaller estimates.
  int32_t unclear_ranks[kMostCounted + kFloats], unclear_points[kMostCounted], best[kMostCounted];
  int unclear = 0;
  unsigned near_previous = 0;
  for (int first = 0; first < size; first += kFloats) {
    const Floats gaps = order.lowers(first + 1) - order.uppers(first);
    const unsigned near_next = at_most(gaps, splat<Floats>(widest));
    const unsigned in_reach = at_most(order.lowers(first), splat<Floats>(threshold));
    const unsigned chosen = (near_previous | near_next | near_next << 1) & in_reach;
    unclear += store_chosen(unclear_ranks + unclear, simd::iota<Ints>() + first, chosen);
    near_previous = near_next >> (kFloats - 1);
  }
  for (int rank = 0; rank < k; ++rank) best[rank] = points[order.place(rank)];
  if (unclear > 0) {
    for (int i = 0; i < unclear; ++i) unclear_points[i] = points[order.place(unclear_ranks[i])];
    sort(unclear_points, unclear);
    for (int i = 0; i < unclear; ++i) best[unclear_ranks[i]] = unclear_points[i];
  }
  std::copy_n(best, k, points);
}

// Fills whole vectors of `estimates`. Gives false if FloatMargin does not hold for some of them.
bool estimate_listed(const Graph& graph, int64_t query, const int32_t* points, int size,
                     float* estimates) {
  const double scale = graph.normalizer(Side::kQueries, query);
  if (!is_dense_float32(graph.problem) || !RowScales::allows(scale)) return false;
  if (graph.problem.width > FloatMargin::kWidest) return false;
  for (int done = 0; done < size; done += kFloats) {
    PointRows<float> rows(graph, size - done, [&](int lane) { return points[done + lane]; });
    if (graph.problem.cosine && !rows.find_scales()) return false;
    Floats values[1];
    rows.estimate(query, [&](int64_t) { return static_cast<float>(scale); }, values);
    if (simd::any(~(values[0] <= FloatMargin::kLargestEstimate))) return false;
    store(estimates + done, values[0]);
  }
  return true;
}

}  // namespace

Shortlists::Shortlists(const Graph& graph, std::span<const int32_t> ids, Margin margin,
                       const float* squared_norms)
    : graph_(graph),
      ids_(ids),
      margin_(margin),
      are_rounded_(squared_norms),
      lists_(ids.size()),
      thresholds_(round_up(ids.size(), kTileColumns), -kInfinity<float>) {
  const double reach = are_rounded_ ? graph.problem.scaled_reach() : graph.problem.reach;
  int64_t total = 0;
  for (int64_t query = 0; query < std::ssize(ids); ++query) {
    const int64_t k = graph.count(id(query));
    const int64_t capacity = round_up(std::min(2 * k + 32, graph.points + 1), kFloats);
    lists_[query] = {total, 0, static_cast<int32_t>(capacity), static_cast<int32_t>(k),
                     squared_norms ? std::sqrt(squared_norms[query]) : 0};
    total += capacity + 2 * kFloats;  // Whole vectors are written past a full list.
    if (graph.is_trivial(id(query))) continue;
    thresholds_[query] = margin.first_threshold(reach, lists_[query].norm);
  }
  estimates_ = allocate<float>(total);
  points_ = allocate<int32_t>(total);
}

void Shortlists::lower_threshold(int64_t query, float kth_estimate) {
  const float threshold = margin_.widen(kth_estimate, lists_[query].norm);
  thresholds_[query] = std::min(thresholds_[query], threshold);
}

// The k-th smallest of some groups' minima is at least the k-th smallest of all.
void Shortlists::tighten(int64_t query, const float* estimates, int64_t size) {
  constexpr int64_t kMostGroups = 1024;
  const int64_t k = lists_[query].k;
  const int64_t groups = std::min({round_up(2 * k, kFloats), size, kMostGroups});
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
  lower_threshold(query, kth_bound(estimates, padded, lists_[query].k, tolerance));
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
  nearest.reset(lists_[query].k);
  double burst[Nearest::kBurst];
  for (int64_t first = 0; first < list.size; first += Nearest::kBurst) {
    const int32_t* const points = &points_[list.start + first];
    const int64_t size = std::min<int64_t>(Nearest::kBurst, list.size - first);
    double* const out = distances ? distances + first : burst;
    graph_.measure(id(query), points, size, out);
    for (int64_t i = 0; i < size; ++i) nearest.add({out[i], points[i]});
  }
}

void Shortlists::make_room(int64_t query, Nearest& scratch) {
  const int64_t k = lists_[query].k;
  shrink(query, k / 8);
  List& list = lists_[query];
  if (list.capacity - list.size > (list.capacity - k) / 4) return;
  const auto distances = allocate<double>(round_up(list.size, kDoubles));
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

// `tighten`, then `offer` for each. It is the faster way where many will pass.
void Shortlists::offer_row(int64_t query, const float* estimates, const int32_t* ids, int size,
                           Nearest& scratch) {
  List& list = lists_[query];
  float* const to_estimates = &estimates_[list.start];
  int32_t* const to_points = &points_[list.start];
  tighten(query, estimates, size);
  for (int first = 0; first < size;) {
    const Floats threshold = splat<Floats>(thresholds_[query]);
    int32_t listed = list.size;
    for (const int32_t capacity = list.capacity; first < size && listed < capacity;
         first += kFloats) {
      const Floats values = load<Floats>(estimates + first);
      const unsigned chosen = at_most(values, threshold);
      store_chosen(to_points + listed, load<Ints>(ids + first), chosen);
      listed += store_chosen(to_estimates + listed, values, chosen);
    }
    list.size = listed;
    if (listed < list.capacity) return;
    make_room(query, scratch);
  }
}

void Shortlists::offer_block(int64_t query, const float* estimates, const int32_t* ids, int size,
                             Nearest& scratch) {
  alignas(64) int32_t hits[kLargestBlock + kFloats];
  const float threshold = thresholds_[query];
  const int count = threshold == kLargest
                        ? INT32_MAX
                        : find_hits<false>(estimates, size, threshold, nullptr, hits);
  // Most points pass at the start, and later if their order brings them ever closer.
  if (count > 2 * kFloats) return offer_row(query, estimates, ids, size, scratch);
  for (int i = 0; i < count; ++i) offer(query, ids[hits[i]], estimates[hits[i]], scratch);
}

void Shortlists::write_by_estimates(int64_t query, Nearest& scratch) {
  const List& list = lists_[query];
  const auto sort_exactly = [&](int32_t* points, int size) {
    double distances[kMostCounted];
    graph_.measure(id(query), points, size, distances);
    scratch.reset(size);
    for (int i = 0; i < size; ++i) scratch.add({distances[i], points[i]});
    for (const Neighbor& point : scratch.trim()) *points++ = static_cast<int32_t>(point.index);
  };
  // Rounding to integers leaves most ranks of wide rows open, and float32 settles nearly all.
  const auto sort = [&](int32_t* points, int size) {
    const int64_t width = graph_.problem.width;
    alignas(64) float finer[kMostCounted];
    if (!are_rounded_ || width < 96 || !estimate_listed(graph_, id(query), points, size, finer)) {
      return sort_exactly(points, size);
    }
    const FloatMargin margin(graph_.problem, PointRows<float>::depth(width));
    sort_first(size, points, finer, size, Margin(margin.growth, margin.slack), 0, sort_exactly);
  };
  int32_t* const points = &points_[list.start];
  sort_first(list.k, points, &estimates_[list.start], list.size, margin_, list.norm, sort);
  write_edges(graph_.problem, graph_.segment.y_begin + id(query), list.k, graph_.segment.x_begin,
              [&](int64_t rank) { return points[rank]; });
}

void Shortlists::finish(int64_t query, Nearest& scratch) {
  const List& list = lists_[query];
  if (graph_.write_if_trivial(id(query), scratch)) return;
  const bool needs_distances = graph_.problem.needs_distances();
  if (list.size > list.k + (needs_distances ? 2 : 16)) shrink(query, 0);
  if (!needs_distances && list.size <= kMostCounted) return write_by_estimates(query, scratch);
  settle(query, scratch, nullptr);
  graph_.write(id(query), scratch);
}

void Shortlists::finish_all(std::span<Shortlists> lists, std::span<Nearest> team) {
  parallel_for(lists[0].lists_.size(), team.size(), [&](int64_t query, int thread) {
    for (const Shortlists& other : lists.subspan(1)) {
      const List& list = other.lists_[query];
      for (int64_t i = list.start; i < list.start + list.size; ++i) {
        lists[0].offer(query, other.points_[i], other.estimates_[i], team[thread]);
      }
    }
    lists[0].finish(query, team[thread]);
  });
}

}  // namespace hopgt::knn
