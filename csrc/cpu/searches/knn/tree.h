// A k-d tree whose nodes have eight children, which are tested at once with SIMD. The distance to a
// box is computed with the same roundings as that to a point, so it never exceeds the distance to a
// point inside. That keeps pruning exact.
#pragma once

#include <array>

#include "cpu/searches/knn/exact.h"

namespace hopgt::knn {

class Tree {
 public:
  static constexpr int64_t kLeaf = 32, kFanOut = 8;
  using LeafDistances = std::array<Doubles, kLeaf / kDoubles>;
  using BoxDistances = std::array<Doubles, kFanOut / kDoubles>;

  // Over the positions of `points`.
  Tree(const Graph& graph, std::span<const int32_t> points, int threads);

  // The boxes of level 0 are the leaves. Those of the top level are the children of box 0.
  int top() const { return static_cast<int>(levels_.size()) - 1; }
  int64_t boxes(int level) const { return levels_[level].first_points.size(); }  // Padded.
  int64_t first_point(int level, int64_t box) const { return levels_[level].first_points[box]; }

  // The points, leaf by leaf.
  const int64_t* order() const { return order_.get(); }

  void bounds_of_leaf(int64_t leaf, double* low, double* high) const {
    for (int f = 0; f < width_; ++f) {
      low[f] = levels_[0].bounds[low_at(leaf, f)],
      high[f] = levels_[0].bounds[low_at(leaf, f) + kFanOut];
    }
  }

  // Squared. They are NaN past the last point.
  HOPGT_INLINE LeafDistances to_points(int64_t leaf, const double* position) const {
    LeafDistances sums;
    HOPGT_UNROLL
    for (Doubles& sum : sums) sum = Doubles{};  // Cleared as a whole, they would stay in memory.
    for (int64_t f = 0; f < width_; ++f) {
      HOPGT_UNROLL
      for (size_t v = 0; v < sums.size(); ++v) {
        const Doubles gap = coordinates_[(leaf * width_ + f) * sums.size() + v] - position[f];
        sums[v] += unfused_product(gap, gap);
      }
    }
    return sums;
  }

  // From a box, or a point given twice, to the children of `parent`, which are boxes of `level`.
  // They are infinite past the last box.
  HOPGT_INLINE BoxDistances to_boxes(int level, int64_t parent, const double* low,
                                     const double* high) const {
    BoxDistances sums = {};
    for (int64_t f = 0; f < width_; ++f) {
      const double* const lows = &levels_[level].bounds[(parent * width_ + f) * 2 * kFanOut];
      for (size_t v = 0; v < sums.size(); ++v) {
        const Doubles below = load<Doubles>(lows + v * kDoubles) - high[f];
        const Doubles above = low[f] - load<Doubles>(lows + kFanOut + v * kDoubles);
        const Doubles gap = simd::max(simd::max(below, above), Doubles{});
        sums[v] += unfused_product(gap, gap);
      }
    }
    return sums;
  }

 private:
  // The boxes of one level. Eight siblings are adjacent: [parent, feature, low or high, sibling].
  struct Level {
    std::vector<double> bounds;
    std::vector<int64_t> first_points;  // The smallest index in each box.
  };

  int64_t low_at(int64_t box, int f) const {
    return (box / kFanOut * width_ + f) * 2 * kFanOut + box % kFanOut;
  }

  void build_levels(int64_t points);
  double& stored(int64_t place, int64_t f) const;

  const int64_t width_;
  std::unique_ptr<int64_t[]> order_;
  std::unique_ptr<Doubles[]> coordinates_;  // [leaf, feature, place]
  std::vector<Level> levels_;               // From the leaves up.
};

}  // namespace hopgt::knn
