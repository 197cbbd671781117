// The route for small graphs. Each SIMD lane holds one query, and keeps its k + 1 best estimates
// sorted with min and max instructions. A query needs exact distances only if two of those are
// within the margin of each other.
#include <atomic>

#include "cpu/parallel.h"
#include "cpu/searches/knn/panels.h"
#include "cpu/searches/knn/routes.h"

namespace hopgt::knn {
namespace {

constexpr int kMostPoints = 1024, kMostNeighbors = 64, kWidest = 1024, kPointsAtOnce = 8;
constexpr int32_t kNoPoint = 0x7F000000;

// A key is an estimate whose last bits are replaced by the point's number.
class QueryLanes {
 public:
  QueryLanes(const Graph& graph, const BroadcastRows& points)
      : graph_(graph),
        points_(points),
        margin_(graph.problem),
        point_bits_(std::bit_ceil<uint32_t>(graph.points) - 1) {}

  bool search(int64_t first, Nearest& scratch) {
    const int lanes = static_cast<int>(std::min<int64_t>(kFloats, graph_.queries - first));
    Panel panel{features_, {}};
    if (!panel.load(graph_, Side::kQueries, first, lanes)) return false;
    alignas(64) int32_t counts[kFloats] = {};
    for (int lane = 0; lane < lanes; ++lane) counts[lane] = graph_.count(first + lane);
    const int most = simd::reduce_max(load<Ints>(counts));
    find_best(panel, first, most + 1);
    Ints unclear = splat<Ints>(graph_.problem.needs_distances() ? -1 : 0);
    for (int rank = 0; rank < most; ++rank) {
      unclear |= (lower(best_[rank + 1]) <= reach(best_[rank])) & (rank < load<Ints>(counts));
    }
    for (int lane = 0; lane < lanes; ++lane) {
      const int count = counts[lane];
      if (count > 0 && unclear[lane]) {
        settle(first + lane, lane, count, scratch);
        continue;
      }
      const auto point = [&, bits = point_bits_](int64_t rank) { return best_[rank][lane] & bits; };
      write_edges(graph_.problem, graph_.segment.y_begin + first + lane, count,
                  graph_.segment.x_begin, point);
    }
    return true;
  }

 private:
  Floats lower(Ints keys) const { return (Floats)(keys & ~point_bits_); }

  Floats reach(Ints keys) const {
    return (Floats)(keys | point_bits_) * margin_.growth + margin_.slack;
  }

  void find_best(const Panel& panel, int64_t first, int size) {
    const int32_t points = static_cast<int32_t>(graph_.points), point_bits = point_bits_;
    const Ints skipped = graph_.problem.skip_self ? simd::iota<Ints>() + static_cast<int32_t>(first)
                                                  : splat<Ints>(-1);
    std::fill_n(best_, size, splat<Ints>(kNoPoint));
    for (int32_t point = 0; point < points; point += kPointsAtOnce) {
      Floats estimates[kPointsAtOnce][1];
      points_.estimate(point, &panel, estimates);
      Ints keys[kPointsAtOnce];
      HOPGT_UNROLL
      for (int i = 0; i < kPointsAtOnce; ++i) {
        const Ints key = (simd::max((Ints)estimates[i][0], Ints{}) & ~point_bits) | (point + i);
        const Ints absent = point + i < points ? skipped : splat<Ints>(point + i);
        keys_[point + i] = keys[i] = absent == point + i ? splat<Ints>(kNoPoint) : key;
      }
      for (int rank = 0; rank < size; ++rank) {
        Ints best = best_[rank];
        HOPGT_UNROLL
        for (Ints& key : keys) {
          const Ints worse = simd::max(best, key);
          best = simd::min(best, key), key = worse;
        }
        best_[rank] = best;
      }
    }
  }

  void settle(int64_t query, int lane, int count, Nearest& nearest) const {
    const int32_t last = ((Ints)reach(best_[count - 1]) | point_bits_)[lane];
    const bool has_all = best_[count][lane] > last;
    const Ints* const keys = has_all ? best_ : keys_;
    int32_t points[kMostPoints + 1];
    int size = 0;
    for (int64_t i = 0, end = has_all ? count : graph_.points; i < end; ++i) {
      points[size] = keys[i][lane] & point_bits_;
      size += keys[i][lane] <= last;
    }
    nearest.reset(count);
    for (int done = 0; done < size; done += Nearest::kBurst) {
      nearest.trim_if_full();
      graph_.offer(query, points + done, std::min(Nearest::kBurst, size - done), nearest);
    }
    graph_.write(query, nearest);
  }

  const Graph& graph_;
  const BroadcastRows& points_;
  const FloatMargin margin_;
  const int32_t point_bits_;
  Floats features_[kWidest];
  Ints best_[kMostNeighbors + 1], keys_[kMostPoints];
};

}  // namespace

bool suits_few_points(const Problem& problem, Segment segment, int64_t k) {
  if (!is_dense_float32(problem) || segment.points() > kMostPoints) return false;
  if (k > kMostNeighbors || problem.width > kWidest) return false;
  const int64_t steps = segment.points() * (problem.width + 2 * k + 2);
  if (suits_few_queries(problem, segment)) {  // Roughly, in cycles.
    const int64_t for_a_query = 400 + segment.points() * (problem.width / kFloats + 3) * 2 / 3;
    const int64_t panels = ceil_div<int64_t>(segment.queries(), kFloats);
    if (panels * steps > 600 + segment.queries() * for_a_query) return false;
  }
  return steps <= 3000 * kFloats || segment.points() <= 6 * kFloats;
}

bool search_few_points(const Graph& graph, Team team) {
  const Problem& problem = graph.problem;
  if (!problem.cosine && (problem.magnitude < 0x1p-30 || problem.magnitude > 0x1p50)) return false;
  const RowScales scales(graph, Side::kPoints);
  const BroadcastRows points(graph, Side::kPoints, scales);
  std::atomic<bool> in_range = scales.in_range();
  const int64_t task_size =
      kFloats * ceil_div<int64_t>(1 << 15, graph.points * problem.width + 512);
  const auto run = [&](int64_t task, int thread) {
    QueryLanes lanes(graph, points);
    const int64_t end = std::min(graph.queries, (task + 1) * task_size);
    for (int64_t first = task * task_size; first < end && in_range; first += kFloats) {
      if (!lanes.search(first, team[thread])) in_range = false;
    }
  };
  graph.queries <= task_size ? run(0, 0)
                             : parallel_for(ceil_div(graph.queries, task_size), team.size(), run);
  return in_range;
}

}  // namespace hopgt::knn
