// The route for points near few dimensions: a k-d tree whose nodes have eight children, tested at
// once. A box's distance is rounded in the same steps as a point's, and rounding keeps order, so it
// never exceeds that of a point inside. The cosine distance is half the squared one between unit
// vectors, up to rounding: there the tree only picks the points to measure.
#include "cpu/parallel.h"
#include "cpu/searches/knn/preprocess.h"
#include "cpu/searches/knn/routes.h"

namespace hopgt::knn {
namespace {

constexpr int64_t kLeaf = 32, kFanOut = 8, kWidestInTree = 32;
constexpr double kFar = kInfinity<double>;

// A point and, in the place of its distance, the coordinate that it is being sorted by.
using KeyedPoint = Neighbor;

// std::nth_element, after partitions without its mispredicted branches have narrowed the range.
void select_nth(KeyedPoint* begin, KeyedPoint* nth, KeyedPoint* end) {
  for (int round = 0; round < 24 && end - begin > 4; ++round) {
    const KeyedPoint a = *begin, b = begin[(end - begin) / 2], c = end[-1];
    const KeyedPoint pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    KeyedPoint* middle = begin;
    for (KeyedPoint* at = begin; at < end; ++at) {
      const KeyedPoint entry = std::exchange(*at, *middle);
      *middle = entry;
      middle += entry < pivot;
    }
    if (middle == nth) return;
    (middle < nth ? begin : end) = middle;
  }
  std::nth_element(begin, nth, end);
}

template <class Body>
void for_each_index(int64_t size, int threads, Body body) {
  constexpr int64_t kRun = 4096;
  parallel_for(ceil_div(size, kRun), threads, [&](int64_t run, int) {
    for (int64_t i = run * kRun; i < std::min(size, (run + 1) * kRun); ++i) body(i);
  });
}

// The boxes of one level. Eight siblings are adjacent: [parent, feature, low or high, sibling].
struct Level {
  std::vector<double> bounds;
  std::vector<int64_t> first_points;  // The smallest index in each box.
};

class Tree {
 public:
  Tree(const Graph& graph, std::span<const int32_t> points, int threads)
      : graph_(graph), width_(graph.problem.width) {
    const auto positions = allocate<double>(graph.points * width_);
    for_each_index(points.size(), threads, [&](int64_t i) {
      graph.position(Side::kPoints, points[i], &positions[points[i] * width_]);
    });
    sort_points(points, positions.get(), threads);
    build_levels(points.size());
  }

  int64_t point_at(int64_t place) const { return order_[place]; }

  // Gives the number of leaves that it read.
  int64_t search(int64_t query, Nearest& nearest) const {
    double position[kWidestInTree];
    graph_.position(Side::kQueries, query, position);
    return visit(static_cast<int>(levels_.size()) - 1, 0, position, query, nearest);
  }

 private:
  // The least distance that a squared distance between positions can stand for.
  template <class Real>
  Real at_least(Real squared) const {
    return graph_.problem.cosine ? squared / 2 - 0x1p-40 : squared;
  }

  // Puts the `half` lowest of the entries, along their widest feature, first. Equal points stay in
  // order of index, so that a search among duplicates can stop early.
  void split(const double* positions, KeyedPoint* entries, int64_t size, int64_t half) const {
    const auto coordinate = [&](int64_t point, int f) { return positions[point * width_ + f]; };
    int widest = 0;
    double widest_extent = -1;
    for (int f = 0; f < width_; ++f) {
      double low = kFar, high = -kFar;
      for (int64_t i = 0; i < size; i += 1 + size / 16) {
        low = std::min(low, coordinate(entries[i].index, f));
        high = std::max(high, coordinate(entries[i].index, f));
      }
      if (high - low > widest_extent) widest = f, widest_extent = high - low;
    }
    for (int64_t i = 0; i < size; ++i) entries[i].distance = coordinate(entries[i].index, widest);
    select_nth(entries, entries + half, entries + size);
  }

  void sort_points(std::span<const int32_t> ids, const double* positions, int threads) {
    const int64_t points = ids.size(), leaves = ceil_div(points, kLeaf);
    const auto entries = allocate<KeyedPoint>(points);
    for (int64_t place = 0; place < points; ++place) entries[place].index = ids[place];
    for (int64_t span = kLeaf * std::bit_ceil<uint64_t>(leaves); span > kLeaf; span /= 2) {
      const int64_t task_size = std::max<int64_t>(span, 2048);
      parallel_for(ceil_div(points, task_size), threads, [&](int64_t task, int) {
        const int64_t end = std::min(points, (task + 1) * task_size);
        for (int64_t begin = task * task_size; begin + span / 2 < end; begin += span) {
          split(positions, &entries[begin], std::min(span, end - begin), span / 2);
        }
      });
    }
    order_ = allocate<int64_t>(leaves * kLeaf);
    coordinates_ = allocate<Doubles>(leaves * width_ * kLeaf / kDoubles);
    for_each_index(leaves * kLeaf, threads, [&](int64_t place) {
      order_[place] = place < points ? entries[place].index : INT64_MAX;
      for (int f = 0; f < width_; ++f) {
        // NaN is never near.
        stored(place, f) = place < points ? positions[order_[place] * width_ + f] : std::nan("");
      }
    });
  }

  double& stored(int64_t place, int f) const {
    auto* const values = reinterpret_cast<double*>(coordinates_.get());
    return values[(place / kLeaf * width_ + f) * kLeaf + place % kLeaf];
  }

  int64_t low_at(int64_t box, int f) const {
    return (box / kFanOut * width_ + f) * 2 * kFanOut + box % kFanOut;
  }

  void build_levels(int64_t points) {
    for (int64_t children = points, group = kLeaf;; group = kFanOut) {
      const int64_t boxes = ceil_div(children, group), padded = round_up(boxes, kFanOut);
      Level level{std::vector<double>(padded * width_ * 2, kFar), std::vector<int64_t>(padded)};
      const Level* const below = levels_.empty() ? nullptr : &levels_.back();
      for (int64_t box = 0; box < boxes; ++box) {
        const int64_t begin = box * group, end = std::min(children, begin + group);
        const int64_t* const firsts = below ? below->first_points.data() : order_.get();
        level.first_points[box] = *std::min_element(firsts + begin, firsts + end);
        for (int f = 0; f < width_; ++f) {
          double low = kFar, high = -kFar;
          for (int64_t child = begin; child < end; ++child) {
            const double* const of = below ? &below->bounds[low_at(child, f)] : &stored(child, f);
            low = std::min(low, of[0]);
            high = std::max(high, of[below ? kFanOut : 0]);
          }
          level.bounds[low_at(box, f)] = low;
          level.bounds[low_at(box, f) + kFanOut] = high;
        }
      }
      levels_.push_back(std::move(level));
      if (boxes <= kFanOut) return;
      children = boxes;
    }
  }

  void scan_leaf(int64_t leaf, const double* position, int64_t query, Nearest& nearest) const {
    constexpr int kVectors = kLeaf / kDoubles;
    Doubles sums[kVectors] = {};
    for (int f = 0; f < width_; ++f) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const Doubles gap = coordinates_[(leaf * width_ + f) * kVectors + v] - position[f];
        sums[v] += unfused_product(gap, gap);
      }
    }
    const int64_t skipped = graph_.skipped(query);
    if (graph_.problem.cosine) {
      int32_t points[kLeaf];
      int size = 0;
      for (int i = 0; i < kLeaf; ++i) {
        points[size] = static_cast<int32_t>(order_[leaf * kLeaf + i]);
        size += (at_least(sums[i / kDoubles][i % kDoubles]) <= nearest.bound().distance) &
                (points[size] != skipped);
      }
      graph_.offer(query, points, size, nearest);
    } else {
      Longs points[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        points[v] = load<Longs>(&order_[leaf * kLeaf + v * kDoubles]);
        sums[v] = points[v] == skipped ? splat<Doubles>(std::nan("")) : sums[v];
      }
      nearest.add(sums, points);
    }
    nearest.trim_if_full();
  }

  // Searches the children of `parent`, which are boxes of `level`, nearest first.
  int64_t visit(int level, int64_t parent, const double* position, int64_t query,
                Nearest& nearest) const {
    constexpr int kVectors = kFanOut / kDoubles;
    const Level& boxes = levels_[level];
    Doubles sums[kVectors] = {};
    for (int f = 0; f < width_; ++f) {
      const double* const lows = &boxes.bounds[(parent * width_ + f) * 2 * kFanOut];
      for (int v = 0; v < kVectors; ++v) {
        const Doubles below = load<Doubles>(lows + v * kDoubles) - position[f];
        const Doubles above = position[f] - load<Doubles>(lows + kFanOut + v * kDoubles);
        const Doubles gap = simd::max(simd::max(below, above), Doubles{});
        sums[v] += unfused_product(gap, gap);
      }
    }
    for (int64_t leaves = 0;;) {
      Doubles lowest = sums[0];
      for (int v = 1; v < kVectors; ++v) lowest = simd::min(lowest, sums[v]);
      const double squared = reduce_min(lowest), distance = at_least(squared);
      if (distance > nearest.bound().distance || distance == kFar) return leaves;
      unsigned closest = 0;
      for (int v = 0; v < kVectors; ++v) {
        closest |= at_most(sums[v], splat<Doubles>(squared)) << v * kDoubles;
      }
      const int child = std::countr_zero(closest);
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = simd::iota<Longs>() + v * kDoubles == child ? splat<Doubles>(kFar) : sums[v];
      }
      const int64_t box = parent * kFanOut + child;
      if (nearest.bound() < Neighbor{distance, boxes.first_points[box]}) continue;
      if (level == 0) {
        scan_leaf(box, position, query, nearest);
        ++leaves;
      } else {
        leaves += visit(level - 1, box, position, query, nearest);
      }
    }
  }

  const Graph& graph_;
  const int64_t width_;
  std::unique_ptr<int64_t[]> order_;        // The points, leaf by leaf.
  std::unique_ptr<Doubles[]> coordinates_;  // [leaf, feature, place]
  std::vector<Level> levels_;               // From the leaves up.
};

// Queries in the tree's order are scattered in memory.
void prefetch_query(const Graph& graph, int64_t query) {
  const Problem& problem = graph.problem;
  __builtin_prefetch(problem.counts.at<int64_t>(graph.segment.y_begin + query));
  __builtin_prefetch(problem.starts.at<int64_t>(graph.segment.y_begin + query));
  with_real_type(problem.y.values, [&]<class Real>(Real) {
    __builtin_prefetch(graph.row<Real>(Side::kQueries, query));
  });
}

void prefetch_edges(const Graph& graph, int64_t query) {
  const int64_t start = *graph.problem.starts.at<int64_t>(graph.segment.y_begin + query);
  for (int64_t edge = start; edge < start + std::min<int64_t>(graph.count(query), 32); edge += 8) {
    __builtin_prefetch(graph.problem.out_queries.at<int64_t>(edge), 1);
    __builtin_prefetch(graph.problem.out_neighbors.at<int64_t>(edge), 1);
  }
}

// Whether a sample of the queries costs less in the tree than in the filter. Both are in cycles.
bool prunes_enough(const Graph& graph, const Tree& tree, Nearest& nearest) {
  constexpr int64_t kSamples = 48;
  const double width = graph.problem.width, of_leaf = 60 + 7 * width;
  double budget = kSamples * (1000 + graph.points * (width + 16) / 100);
  for (int64_t sample = 0; sample < kSamples && budget > 0; ++sample) {
    const int64_t query = (2 * sample + 1) * graph.queries / (2 * kSamples);
    nearest.reset(std::clamp<int64_t>(graph.count(query), 1, 256));
    budget -= of_leaf * tree.search(query, nearest);
  }
  return budget > 0;
}

}  // namespace

bool try_search_tree(const Graph& graph, Team team) {
  constexpr int64_t kQueries = 128;
  const int64_t width = graph.problem.width;
  if (width > kWidestInTree || graph.queries < 512) return false;
  // So many points are dense enough whatever they are. Otherwise only a tree can tell, and enough
  // queries must make that trial cheap beside the filter.
  const bool is_sure = graph.points >= int64_t{256} << width;
  if (!is_sure && (graph.queries < 8192 || graph.points < 4096)) return false;
  if (!is_sure) {  // A tree of all points reads no fewer leaves than one of some.
    std::vector<int32_t> some = all_rows(graph.points / 8);
    for (int32_t& point : some) point *= 8;
    if (!prunes_enough(graph, Tree(graph, some, team.size()), team[0])) return false;
  }
  std::vector<int32_t> points = all_rows(graph.points);
  // Boxes prune ties by index, but only where their distances are exact.
  if (graph.problem.cosine) drop_surplus_duplicates(graph, points);
  const Tree tree(graph, points, team.size());
  if (!is_sure && !prunes_enough(graph, tree, team[0])) return false;
  // In the tree's order, successive queries read the same leaves.
  const bool in_tree_order = graph.problem.is_self && std::ssize(points) == graph.points;
  parallel_for(ceil_div(graph.queries, kQueries), team.size(), [&](int64_t task, int thread) {
    for (int64_t i = task * kQueries; i < std::min(graph.queries, (task + 1) * kQueries); ++i) {
      const int64_t query = in_tree_order ? tree.point_at(i) : i;
      if (in_tree_order && i + 1 < graph.queries) prefetch_query(graph, tree.point_at(i + 1));
      if (graph.write_if_trivial(query, team[thread])) continue;
      prefetch_edges(graph, query);
      team[thread].reset(graph.count(query));
      tree.search(query, team[thread]);
      graph.write(query, team[thread]);
    }
  });
  return true;
}

}  // namespace hopgt::knn
