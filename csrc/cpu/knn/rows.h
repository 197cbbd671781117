// The estimates of panels.h, summed along the rows. That spares transposing the points, which costs
// more than the sums of one query. It takes float64 too.
#pragma once

#include "cpu/knn/panels.h"

namespace hopgt::knn {

// Lane i is the sum of `vectors[i]`.
template <class V, int Block = 1>
HOPGT_INLINE V sum_each(V (&vectors)[simd::kSize<V>]) {
  if constexpr (Block == simd::kSize<V>) {
    return vectors[0];
  } else {
    HOPGT_UNROLL
    for (int i = 0; i < simd::kSize<V>; i += 2 * Block) {
      const V a = vectors[i], b = vectors[i + Block];
      vectors[i] = simd::alternate<Block, 0>(a, b) + simd::alternate<Block, 1>(a, b);
    }
    return sum_each<V, 2 * Block>(vectors);
  }
}

// Up to a vector of points, a lane each. The last one fills the other lanes.
template <class Real>
class PointRows {
  using V = simd::Vec<Real>;

 public:
  static constexpr int kRows = simd::kLanes<Real>;
  using Estimates = simd::Vec<float, kRows>;

  PointRows(const Graph& graph, int64_t first, int64_t count)
      : graph_(graph),
        first_(graph.row<Real>(Side::kPoints, first)),
        stride_(graph.row<Real>(Side::kPoints, first + (count > 1)) - first_),
        last_(std::min<int64_t>(count, kRows) - 1) {}

  // For the cosine distance. Gives false if a norm is too small or too large for the margin.
  bool find_scales() {
    const V squares = sum(first_, [](V a, V) { return a * a; });
    for (int lane = 0; lane < kRows; ++lane) scales_[lane] = 1 / std::sqrt(squares[lane]);
    const auto in_range = (squares >= 0x1p-80f) & (squares <= 0x1p80f);
    for (int lane = 0; simd::any(~in_range) && lane < kRows; ++lane) {
      if (in_range[lane]) continue;
      const std::span<const Real> features(row(lane), graph_.problem.width);
      if (std::ranges::any_of(features, [](Real value) { return value != 0; })) return false;
      scales_[lane] = 0;
    }
    return true;
  }

  HOPGT_INLINE Estimates estimate(int64_t query, const RowScales& query_scales) const {
    const Real* const of_query = graph_.row<Real>(Side::kQueries, query);
    const V distances =
        graph_.problem.cosine
            ? 1 - sum(of_query, [](V a, V b) { return a * b; }) * (scales_ * query_scales[query])
            : sum(of_query, [](V a, V b) { return (a - b) * (a - b); });
    return __builtin_convertvector(distances, Estimates);
  }

 private:
  const Real* row(int64_t lane) const { return first_ + std::min(lane, last_) * stride_; }

  // A row at a time, since memory is read fastest in order. Inlined, it would run out of registers.
  [[gnu::noinline]] V sum(const Real* query, auto term) const {
    const int64_t width = graph_.problem.width;
    V sums[kRows];
    HOPGT_UNROLL
    for (int lane = 0; lane < kRows; ++lane) {
      const Real* const point = row(lane);
      V even = {}, odd = {};
      const auto add = [&](V& to, int64_t f) {
        to += term(load<V>(point + f), load<V>(query + f));
        __builtin_prefetch(point + f + 4096 / sizeof(Real));
      };
      int64_t f = 0;
      for (; f + 2 * kRows <= width; f += 2 * kRows) add(even, f), add(odd, f + kRows);
      if (f + kRows <= width) add(even, f), f += kRows;
      if (f < width)
        odd += term(load_first(point + f, width - f), load_first(query + f, width - f));
      sums[lane] = even + odd;
    }
    return sum_each(sums);
  }

  const Graph& graph_;
  const Real* const first_;
  const int64_t stride_, last_;
  V scales_ = {};
};

}  // namespace hopgt::knn
