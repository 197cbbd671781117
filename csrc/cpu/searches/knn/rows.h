// The same estimates as panels.h, but summed along the rows, in any dtype. For a few queries, that
// is cheaper than transposing the points.
#pragma once

#include "cpu/searches/knn/half_precision.h"
#include "cpu/searches/knn/panels.h"

namespace hopgt::knn {

// Adds lanes that are `Block` or more apart. If `Count` is the number of lanes, lane i is the sum
// of `vectors[i]`. Fewer are a step on the way, which a call with a larger `Block` takes further.
template <int Block, class V, int Count>
HOPGT_INLINE V sum_each(const V (&vectors)[Count]) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    V sums[Count / 2];
    HOPGT_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      const V a = vectors[2 * i], b = vectors[2 * i + 1];
      sums[i] = simd::alternate<Block, 0>(a, b) + simd::alternate<Block, 1>(a, b);
    }
    return sum_each<2 * Block>(sums);
  }
}

// Up to a vector of points, a lane each. The other lanes repeat some of them.
template <class Stored>
class PointRows {
  using Real = Computed<Stored>;
  using V = simd::Vec<Real>;

 public:
  static constexpr int kRows = simd::kLanes<Real>;
  // Rows that are summed side by side share the loads of a query. Main memory prefers one.
  static constexpr int kUsuallyAtOnce = std::min(4, kRows);
  using Estimates = simd::Vec<float, kRows>;

  // The most additions that a term passes through.
  static int64_t depth(int64_t width) { return width / kRows + 5; }

  // The points `point(0 .. count)`. Those `ahead` rows on are fetched.
  HOPGT_INLINE PointRows(const Graph& graph, int64_t count, auto point, int64_t ahead = 0)
      : graph_(graph), count_(static_cast<int>(std::min<int64_t>(count, kRows))) {
    const Stored* const first = graph.row<Stored>(Side::kPoints, 0);
    const int64_t stride = graph.problem.x.values.stride[0];
    for (int lane = 0; lane < kRows; ++lane) {
      rows_[lane] = first + point(std::min(lane, count_ - 1)) * stride;
    }
    ahead_ = ahead * stride;
  }

  // For the cosine distance. Gives false if a norm is too small or too large for the margin.
  bool find_scales() {
    V squares[1];
    sum<1>({graph_.row<Real>(Side::kQueries, 0)}, squares, [](V a, V) { return a * a; });
    for (int lane = 0; lane < kRows; ++lane) scales_[lane] = 1 / std::sqrt(squares[0][lane]);
    const auto in_range = (squares[0] >= 0x1p-80f) & (squares[0] <= 0x1p80f);
    for (int lane = 0; simd::any(~in_range) && lane < kRows; ++lane) {
      if (in_range[lane]) continue;
      scales_[lane] = 0;
      if (lane >= count_) continue;
      const std::span<const Stored> features(rows_[lane], graph_.problem.width);
      if (std::ranges::any_of(features, [](Real value) { return value != 0; })) return false;
    }
    return true;
  }

  // From the queries `first` and on. `scale(query)` makes one a unit vector.
  template <int AtOnce = kUsuallyAtOnce, int Queries>
  HOPGT_INLINE void estimate(int64_t first, auto scale, Estimates (&out)[Queries]) const {
    const Real* queries[Queries];
    for (int q = 0; q < Queries; ++q) queries[q] = graph_.row<Real>(Side::kQueries, first + q);
    V sums[Queries];
    if (graph_.problem.cosine) {
      sum<AtOnce>(queries, sums, [](V a, V b) { return a * b; });
      for (int q = 0; q < Queries; ++q) sums[q] = 1 - sums[q] * (scales_ * scale(first + q));
    } else {
      sum<AtOnce>(queries, sums, [](V a, V b) { return (a - b) * (a - b); });
    }
    for (int q = 0; q < Queries; ++q) out[q] = __builtin_convertvector(sums[q], Estimates);
  }

 private:
  template <int AtOnce, int Queries>
  HOPGT_INLINE void sum(const Real* const (&queries)[Queries], V (&out)[Queries], auto term) const {
    constexpr int kRounds = kRows / AtOnce;
    const int64_t width = graph_.problem.width, ahead = ahead_;
    V rounds[Queries][kRounds];
#pragma GCC unroll 1
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round * AtOnce >= count_) {
        for (int q = 0; q < Queries; ++q) rounds[q][round] = rounds[q][0];
        continue;
      }
      V sums[Queries][AtOnce] = {};
      const Stored* const next = rows_[round * AtOnce] + ahead;  // In the order of memory.
      const auto add = [&](int64_t f, auto read) HOPGT_INLINED {
        V of_queries[Queries];
        HOPGT_UNROLL
        for (int q = 0; q < Queries; ++q) of_queries[q] = read(queries[q] + f);
        HOPGT_UNROLL
        for (int i = 0; i < AtOnce; ++i) {
          const Stored* const row = rows_[round * AtOnce + i];
          const V of_point = read(row + f);
          __builtin_prefetch(next + f * AtOnce + i * kRows);
          HOPGT_UNROLL
          for (int q = 0; q < Queries; ++q) sums[q][i] += term(of_point, of_queries[q]);
        }
      };
      int64_t f = 0;
      for (; f + kRows <= width; f += kRows) add(f, [](auto* from) { return load_whole(from); });
      if (f < width) add(f, [&](auto* from) { return load_first(from, width - f); });
      HOPGT_UNROLL
      for (int q = 0; q < Queries; ++q) rounds[q][round] = sum_each<1>(sums[q]);
    }
    HOPGT_UNROLL
    for (int q = 0; q < Queries; ++q) out[q] = sum_each<AtOnce>(rounds[q]);
  }

  const Graph& graph_;
  const int count_;
  const Stored* rows_[kRows];
  int64_t ahead_;
  V scales_ = {};
};

}  // namespace hopgt::knn
