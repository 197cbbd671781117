// Farthest point sampling on a k-d tree. Each box stores its point that is farthest from all picks
// so far. A new pick skips every box that is at least that far from it, since nothing there can
// change.
#include "cpu/searches/fps/fps.h"

#include "cpu/parallel.h"
#include "cpu/searches/knn/preprocess.h"
#include "cpu/searches/knn/tree.h"

namespace hopgt {
namespace {

using namespace knn;

constexpr int64_t kLeaf = Tree::kLeaf, kFanOut = Tree::kFanOut;
constexpr double kPicked = -1;  // Also the distance of padding.

// Of equal distances, the lowest index wins.
template <int Size>
HOPGT_INLINE Neighbor farthest_of(const double* distances, const int64_t* indices) {
  Doubles highest = load<Doubles>(distances);
  for (int i = kDoubles; i < Size; i += kDoubles)
    highest = simd::max(highest, load<Doubles>(distances + i));
  const double distance = simd::reduce_max(highest);
  Longs lowest = splat<Longs>(INT64_MAX);
  for (int i = 0; i < Size; i += kDoubles) {
    lowest = load<Doubles>(distances + i) == distance ? simd::min(lowest, load<Longs>(indices + i))
                                                      : lowest;
  }
  return {distance, reduce_min(lowest)};
}

class Sampler {
 public:
  Sampler(const Graph& graph, int threads)
      : graph_(graph),
        tree_(graph, all_rows(graph.points), threads),
        position_(graph.problem.width),
        places_(graph.points),
        distances_(round_up(graph.points, kLeaf), kPicked) {
    std::fill_n(distances_.begin(), graph.points, kInfinity<double>);
    for (int64_t place = 0; place < graph.points; ++place) places_[tree_.order()[place]] = place;
    for (int64_t level = 0, span = kLeaf; level <= tree_.top(); ++level, span *= kFanOut) {
      Farthest& boxes = levels_.emplace_back();
      for (int64_t box = 0; box < tree_.boxes(level); ++box) {
        boxes.distances.push_back(box * span < graph.points ? kInfinity<double> : kPicked);
        boxes.points.push_back(tree_.first_point(level, box));
      }
    }
  }

  // Picks `point`, and gives the next.
  int64_t pick(int64_t point) {
    graph_.position(Side::kPoints, point, position_.data());
    distances_[place_ = places_[point]] = kPicked;
    return update(tree_.top(), 0).index;
  }

 private:
  struct Farthest {
    std::vector<double> distances;
    std::vector<int64_t> points;
  };

  Neighbor update_leaf(int64_t leaf) {
    double* to = &distances_[leaf * kLeaf];
    for (const Doubles distances : tree_.to_points(leaf, position_.data())) {
      store(to, simd::min(distances, load<Doubles>(to)));
      to += kDoubles;
    }
    return farthest_of<kLeaf>(&distances_[leaf * kLeaf], tree_.order() + leaf * kLeaf);
  }

  // Gives the farthest point below `parent`, whose children are boxes of `level`.
  Neighbor update(int level, int64_t parent) {
    double* const distances = &levels_[level].distances[parent * kFanOut];
    int64_t* const points = &levels_[level].points[parent * kFanOut];
    unsigned unchanged = 0;
    for (int first = 0;
         const Doubles bounds : tree_.to_boxes(level, parent, position_.data(), position_.data())) {
      unchanged |= at_most(load<Doubles>(distances + first), bounds) << first;
      first += kDoubles;
    }
    const int64_t own = place_ / kLeaf >> level * std::countr_zero<unsigned>(kFanOut);
    if (own / kFanOut == parent) unchanged &= ~(1u << own % kFanOut);
    for (unsigned bits = ~unchanged & ((1 << kFanOut) - 1); bits; bits &= bits - 1) {
      const int64_t child = std::countr_zero(bits), box = parent * kFanOut + child;
      const Neighbor farthest = level == 0 ? update_leaf(box) : update(level - 1, box);
      distances[child] = farthest.distance, points[child] = farthest.index;
    }
    return farthest_of<kFanOut>(distances, points);
  }

  const Graph& graph_;
  const Tree tree_;
  std::vector<double> position_;   // Of the latest pick,
  int64_t place_;                  // and its place in the tree.
  std::vector<int64_t> places_;    // Of each point.
  std::vector<double> distances_;  // From each place to its nearest pick, squared.
  std::vector<Farthest> levels_;
};

}  // namespace

void fps(FarthestPoints problem, int threads) {
  Problem points = {};
  points.x.values = problem.x, points.width = problem.x.shape[1];
  const int64_t graphs = problem.graphs.shape[0];
  const auto sample = [&](int64_t index, int team) {
    const auto [begin, end, first, out_begin, out_end] = problem.graph(index);
    const Graph graph(points, {begin, end, 0, 0}, 1);
    Sampler sampler(graph, team);
    for (int64_t place = out_begin, point = first - begin;; point = sampler.pick(point)) {
      *problem.out.at<int64_t>(place) = begin + point;
      if (++place == out_end) return;
      if (place % 64 == 0) check_interrupt();
    }
  };
  if (graphs == 1) return sample(0, threads);
  parallel_for(graphs, threads, [&](int64_t index, int) { sample(index, 1); });
}

}  // namespace hopgt
