// The route for low-dimensional points: a search of the k-d tree. For the cosine distance the tree
// holds unit vectors, and only picks the points that then get exact distances.
#include "cpu/parallel.h"
#include "cpu/searches/knn/preprocess.h"
#include "cpu/searches/knn/routes.h"
#include "cpu/searches/knn/tree.h"

namespace hopgt::knn {
namespace {

constexpr int64_t kLeaf = Tree::kLeaf, kFanOut = Tree::kFanOut, kWidestInTree = 32;
constexpr int kMostShared = 20;
constexpr double kFar = kInfinity<double>;

class TreeSearch {
 public:
  TreeSearch(const Graph& graph, const Tree& tree) : graph_(graph), tree_(tree) {}

  // Gives the number of leaves that it read.
  int64_t run(int64_t query, int64_t k, Nearest& nearest) const {
    double position[kWidestInTree];
    graph_.position(Side::kQueries, query, position);
    nearest.reset(k, {graph_.problem.reach, graph_.problem.index_at_reach()});
    if (shared_ < 0) return visit(tree_.top(), 0, position, query, nearest);
    int32_t leaves[kMostShared * kFanOut + kFloats], *end = leaves;
    for (const int64_t parent : std::span(parents_, shared_)) {
      const unsigned children =
          up_to(tree_.to_boxes(0, parent, position, position), graph_.problem.reach);
      end = simd::store_set_bits(children, static_cast<int32_t>(parent * kFanOut), end);
    }
    for (const int32_t leaf : std::span(leaves, end)) scan_leaf(leaf, position, query, nearest);
    return end - leaves;
  }

  // Within a radius, the queries of a leaf need nearly the same boxes, so they walk down only once.
  void share_walk(int64_t leaf) {
    double low[kWidestInTree], high[kWidestInTree];
    tree_.bounds_of_leaf(leaf, low, high);
    shared_ = 0;
    if (!list_parents(tree_.top(), 0, low, high)) shared_ = -1;
  }

 private:
  // The least distance that a squared distance between positions can stand for.
  template <class Real>
  Real at_least(Real squared) const {
    return graph_.problem.cosine ? squared / 2 - 0x1p-40 : squared;
  }

  void scan_leaf(int64_t leaf, const double* position, int64_t query, Nearest& nearest) const {
    constexpr int kVectors = kLeaf / kDoubles;
    Tree::LeafDistances sums = tree_.to_points(leaf, position);
    const int64_t skipped = graph_.skipped(query);
    if (graph_.problem.cosine) {
      double squares[kLeaf];
      HOPGT_UNROLL
      for (int v = 0; v < kVectors; ++v) store(squares + v * kDoubles, sums[v]);
      int32_t points[kLeaf];
      int size = 0;
      for (int i = 0; i < kLeaf; ++i) {
        points[size] = static_cast<int32_t>(tree_.order()[leaf * kLeaf + i]);
        size += (at_least(squares[i]) <= nearest.bound().distance) & (points[size] != skipped);
      }
      graph_.offer(query, points, size, nearest);
    } else {
      Longs points[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        points[v] = load<Longs>(&tree_.order()[leaf * kLeaf + v * kDoubles]);
        sums[v] = points[v] == skipped ? splat<Doubles>(std::nan("")) : sums[v];
      }
      nearest.add(sums.data(), points);
    }
    nearest.trim_if_full();
  }

  // Searches the children of `parent`, which are boxes of `level`, nearest first.
  int64_t visit(int level, int64_t parent, const double* position, int64_t query,
                Nearest& nearest) const {
    Tree::BoxDistances sums = tree_.to_boxes(level, parent, position, position);
    for (int64_t leaves = 0;;) {
      Doubles lowest = sums[0];
      for (const Doubles values : sums) lowest = simd::min(lowest, values);
      const double squared = reduce_min(lowest), distance = at_least(squared);
      if (distance > nearest.bound().distance || distance == kFar) return leaves;
      const int child = std::countr_zero(up_to(sums, squared));
      for (int v = 0; v < std::ssize(sums); ++v) {
        sums[v] = simd::iota<Longs>() + v * kDoubles == child ? splat<Doubles>(kFar) : sums[v];
      }
      const int64_t box = parent * kFanOut + child;
      if (nearest.bound() < Neighbor{distance, tree_.first_point(level, box)}) continue;
      if (level == 0) {
        scan_leaf(box, position, query, nearest);
        ++leaves;
      } else {
        leaves += visit(level - 1, box, position, query, nearest);
      }
    }
  }

  static unsigned up_to(const Tree::BoxDistances& sums, double squared) {
    unsigned children = 0;
    for (size_t v = 0; v < sums.size(); ++v)
      children |= at_most(sums[v], splat<Doubles>(squared)) << v * kDoubles;
    return children;
  }

  // Lists the parents of the leaves within reach of a box. Gives false if they are many.
  bool list_parents(int level, int64_t parent, const double* low, const double* high) {
    unsigned children = up_to(tree_.to_boxes(level, parent, low, high), graph_.problem.reach);
    if (level == 0) {
      parents_[shared_] = parent;
      return (shared_ += children != 0) < kMostShared;
    }
    for (; children; children &= children - 1) {
      if (!list_parents(level - 1, parent * kFanOut + std::countr_zero(children), low, high))
        return false;
    }
    return true;
  }

  const Graph& graph_;
  const Tree& tree_;
  int64_t parents_[kMostShared];
  int shared_ = -1;  // The number of those, if the queries share them.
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
    if (graph.problem.out_queries)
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
    const int64_t k = std::clamp<int64_t>(graph.count(query), 1, 256);
    budget -= of_leaf * TreeSearch(graph, tree).run(query, k, nearest);
  }
  return budget > 0;
}

}  // namespace

bool try_search_tree(const Graph& graph, Team team) {
  constexpr int64_t kQueries = 128;
  const int64_t width = graph.problem.width;
  if (width > kWidestInTree) return false;
  // With this many points a tree always prunes well. With fewer, only a trial can tell, and there
  // must be enough queries to pay for it.
  const bool is_sure = suits_tree_at_any_size(graph) ||
                       (graph.points >= int64_t{256} << width && graph.queries >= 512);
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
    TreeSearch search(graph, tree);
    for (int64_t i = task * kQueries; i < std::min(graph.queries, (task + 1) * kQueries); ++i) {
      if (in_tree_order && graph.problem.reach < kFar && i % kLeaf == 0)
        search.share_walk(i / kLeaf);
      const int64_t query = in_tree_order ? tree.order()[i] : i;
      if (in_tree_order && i + 1 < graph.queries) prefetch_query(graph, tree.order()[i + 1]);
      if (graph.write_if_trivial(query, team[thread])) continue;
      prefetch_edges(graph, query);
      search.run(query, graph.count(query), team[thread]);
      graph.write(query, team[thread]);
    }
  });
  return true;
}

}  // namespace hopgt::knn
