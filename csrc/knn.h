// What the CPU and CUDA searches share: the arguments, the exact distance and the filter's bound.
#pragma once

#include <cmath>

#include "view.h"

namespace hopgt::knn {

// A matrix of float32 or float64: dense with adjacent columns, or CSR with sorted columns.
struct Features {
  View values;
  View row_starts, columns;  // int64, for CSR only.
};

// A graph of the batch, as ranges of rows.
struct Segment {
  int64_t x_begin, x_end, y_begin, y_end;

  HOPGT_SHARED int64_t points() const { return x_end - x_begin; }
  HOPGT_SHARED int64_t queries() const { return y_end - y_begin; }
};

// Points `x` and queries `y` are sorted by graph. All indices are contiguous int64.
struct Problem {
  Features x, y;
  int64_t width;
  double magnitude;  // The largest absolute feature.
  bool cosine;
  bool is_self;  // `y` is `x`, in the same graphs.
  bool skip_self;
  View segments;      // [graphs, 4], in order, each with a query at least.
  View counts;        // [queries]: how many neighbours to find, at most as many as there are.
  View starts;        // [queries]: where they go in the outputs.
  View x_ids, y_ids;  // The rows' numbers before sorting, or None.
  View out_queries, out_neighbors;
  View out_distances;  // In the features' dtype, or None.

  HOPGT_SHARED Segment segment(int64_t index) const {
    const int64_t* row = segments.at<int64_t>(index);
    return {row[0], row[1], row[2], row[3]};
  }

  HOPGT_SHARED int64_t count(int64_t query) const { return counts.at<int64_t>()[query]; }

  // Whether a squared distance could be infinite. No filter's bound holds then.
  HOPGT_SHARED bool may_overflow() const { return !cosine && magnitude > 0x1p480; }

  // A power of two that brings the features into the range where a filter can square them in
  // float32. Its cap keeps what underflows in an exact distance far below Margin::kNegligible.
  double filter_scale() const {
    return cosine ? 1 : std::ldexp(1.0, 46 - std::ilogb(std::fmax(magnitude, 0x1p-354)));
  }

  // `distance` is the one that ranks: squared, unless it is the cosine distance.
  HOPGT_SHARED void write_distance(int64_t edge, double distance) const {
    if (!cosine) distance = sqrt(distance);
    if (out_distances.dtype == DType::kFloat64) {
      out_distances.at<double>()[edge] = distance;
    } else {
      out_distances.at<float>()[edge] = static_cast<float>(distance);
    }
  }
};

// a * b, rounded, so that no compiler can fuse it with the sum that follows. `Real` is a double or
// a vector of them. The empty assembly hides from the optimiser that the value is a product.
template <class Real>
HOPGT_SHARED Real unfused_product(Real a, Real b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#else
  Real product = a * b;
#if defined(__x86_64__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
#endif
}

HOPGT_SHARED double cosine_distance(double dot, double norm, double other_norm) {
  const double norms = norm * other_norm;
  return norms == 0 ? 1 : 1 - dot / norms;
}

// How far a filter's estimates can misorder points. docs/knn.md derives the formula.
//
// A filter moves each row p (normalised for the cosine, centred, scaled) to a rounded row r with
// ‖r − p‖ ≤ rounding·‖r‖ + kNegligible, and estimates ‖r − r'‖² within noise·(‖r‖ + ‖r'‖)².
class Margin {
 public:
  static constexpr float kNegligible = 0x1p-40f;
  static constexpr float kRoundoff = 0x1p-24f;

  // Needs rounding ≤ 1/8 and noise ≤ 1/64.
  HOPGT_SHARED Margin(const Problem& problem, float rounding, float noise)
      : rounding_(rounding),
        noise_(4.5f * noise),
        floor_(4 * kNegligible + (problem.cosine ? sqrtf(0x1p-47f * (problem.width + 8)) : 0)),
        growth_((1 + 22 * noise + 0x1p-18f) / ((1 - rounding) * (1 - rounding))) {}

  // No point whose estimate is above the result ranks before one whose estimate is at most
  // `estimate`. `norm` is ‖r‖ of the query.
  HOPGT_SHARED float widen(float estimate, float norm) const {
    const float noise = noise_ * norm * norm;
    const float distance = sqrtf((estimate > 0 ? estimate : 0) + noise);
    const float reach = distance + rounding_ * (distance + 4 * norm) + floor_;
    return (reach * reach + noise) * growth_;
  }

 private:
  float rounding_, noise_, floor_, growth_;
};

}  // namespace hopgt::knn
