// float32 estimates of Σ(x − y)² or of the cosine distance. A panel is some rows, transposed so
// that each SIMD lane holds one.
#pragma once

#include "cpu/searches/knn/exact.h"

namespace hopgt::knn {

inline bool is_dense_float32(const Problem& problem) {
  return problem.x.values.dtype == DType::kFloat32 && !problem.x.row_starts && problem.width > 0;
}

// No point whose estimate is above `growth * estimate + slack` ranks before one with that estimate.
// docs/knn.md derives it.
struct FloatMargin {
  static constexpr int64_t kWidest = 1 << 16;
  static constexpr float kLargestEstimate = 0x1p120f;

  explicit FloatMargin(const Problem& problem) : FloatMargin(problem, problem.width) {}

  // For sums in which no term passes through more than `depth` additions.
  FloatMargin(const Problem& problem, int64_t depth)
      : growth(1 + 0x1p-24f * (2.1f * (problem.cosine ? 0 : depth) + 16)),
        slack(problem.cosine ? 0x1p-24f * (4.2f * depth + 40) : 0x1p-100f) {}

  float growth, slack;
};

// Up to kFloats rows, a lane each. The last row fills the other lanes.
struct Panel {
  Floats* features;  // Room for the width, rounded up to kFloats.
  Floats scales;     // For the cosine distance.

  // Gives false if a norm is too small or too large for the margin. `ahead` rows on are fetched.
  HOPGT_INLINE bool load(const Graph& graph, Side side, int64_t first, int64_t count,
                         int64_t ahead = 0) {
    const int64_t width = graph.problem.width;
    const float* const row = graph.row<float>(side, first);
    const int64_t stride = graph.row<float>(side, first + (count > 1)) - row;
    const float* rows[kFloats];
    for (int i = 0; i < kFloats; ++i) rows[i] = row + std::min<int64_t>(i, count - 1) * stride;
    for (int64_t f = 0; f < width; f += kFloats) {
      Floats square[kFloats];
      const int size = static_cast<int>(std::min<int64_t>(width - f, kFloats));
      HOPGT_UNROLL
      for (int i = 0; i < kFloats; ++i) {
        square[i] =
            size == kFloats ? simd::load<Floats>(rows[i] + f) : load_first(rows[i] + f, size);
        if (ahead) __builtin_prefetch(rows[i] + f + ahead * stride, 0, 2);
      }
      transpose(square);
      HOPGT_UNROLL
      for (int i = 0; i < kFloats; ++i) features[f + i] = square[i];
    }
    return !graph.problem.cosine || find_scales(width);
  }

 private:
  bool find_scales(int64_t width) {
    Floats squares[4] = {};
    Ints bits = {};
    for (int64_t f = 0; f < width; f += 4) {  // Features past the width are zero.
      for (int i = 0; i < 4; ++i) {
        squares[i] += features[f + i] * features[f + i];
        bits |= (Ints)features[f + i];
      }
    }
    const Floats sums = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    const Ints is_zero = (bits & INT32_MAX) == 0;
    for (int lane = 0; lane < kFloats; ++lane) scales[lane] = 1 / std::sqrt(sums[lane]);
    scales = is_zero ? Floats{} : scales;
    return !simd::any(~(is_zero | ((sums >= 0x1p-80f) & (sums <= 0x1p80f))));
  }
};

// For the cosine distance, what makes the rows of a side unit vectors.
class RowScales {
 public:
  RowScales(const Graph& graph, Side side) {
    if (!graph.problem.cosine) return;
    scales_.resize(side == Side::kPoints ? graph.points : graph.queries);
    for (int64_t row = 0; row < std::ssize(scales_); ++row) {
      const double scale = graph.normalizer(side, row);
      in_range_ &= allows(scale);
      scales_[row] = in_range_ ? static_cast<float>(scale) : 0;
    }
  }

  // An infinite norm's inverse is 0 too, but then its products are not finite.
  static bool allows(double scale) { return scale == 0 || (scale >= 0x1p-40 && scale <= 0x1p40); }

  // Whether the margin holds for their norms.
  bool in_range() const { return in_range_; }

  bool empty() const { return scales_.empty(); }
  float operator[](int64_t row) const { return scales_[row]; }

 private:
  std::vector<float> scales_;
  bool in_range_ = true;
};

// The rows of the other side, whose features are broadcast.
class BroadcastRows {
 public:
  BroadcastRows(const Graph& graph, Side side, const RowScales& scales)
      : width_(graph.problem.width),
        size_(side == Side::kPoints ? graph.points : graph.queries),
        first_(graph.row<float>(side, 0)),
        stride_(graph.row<float>(side, size_ > 1) - first_),
        scales_(scales) {}

  // From `Rows` rows to the lanes of `Panels` panels. The last row stands in for those past it.
  template <int Rows, int Panels>
  HOPGT_INLINE void estimate(int64_t first, const Panel* panels,
                             Floats (&out)[Rows][Panels]) const {
    if (scales_.empty()) {
      return sum(first, panels, out, [](Floats a, float b) { return (a - b) * (a - b); });
    }
    sum(first, panels, out, [](Floats a, float b) { return a * b; });
    HOPGT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float scale = scales_[std::min(first + r, size_ - 1)];
      HOPGT_UNROLL
      for (int p = 0; p < Panels; ++p) out[r][p] = 1 - out[r][p] * (panels[p].scales * scale);
    }
  }

 private:
  template <int Rows, int Panels>
  HOPGT_INLINE void sum(int64_t first, const Panel* panels, Floats (&out)[Rows][Panels],
                        auto term) const {
    const float* rows[Rows];
    HOPGT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rows[r] = first_ + std::min(first + r, size_ - 1) * stride_;
      HOPGT_UNROLL
      for (int p = 0; p < Panels; ++p) out[r][p] = Floats{};
    }
    for (int64_t f = 0; f < width_; ++f) {
      HOPGT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        HOPGT_UNROLL
        for (int p = 0; p < Panels; ++p) out[r][p] += term(panels[p].features[f], rows[r][f]);
      }
    }
  }

  const int64_t width_, size_;
  const float* const first_;
  const int64_t stride_;
  const RowScales& scales_;
};

}  // namespace hopgt::knn
