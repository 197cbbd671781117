// What the CPU and CUDA neighbour searches share: the arguments, the exact distance, and the
// margin, which bounds the error of an estimated distance. docs/knn.md explains the method.
#pragma once

#include <cfloat>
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
  View out_queries;   // Or None.
  View out_neighbors;
  View out_distances;  // In the features' dtype, or None.
  // A radius search keeps the neighbours whose squared distance is below `reach`, and writes their
  // number for each query to `out_found`. Otherwise these are None and infinite.
  View out_found;
  double reach;

  HOPGT_SHARED bool needs_distances() const { return out_distances || out_found; }

  // Every neighbour ranks before a point with this index at the distance `reach`.
  HOPGT_SHARED int32_t index_at_reach() const { return out_found ? -1 : INT32_MAX; }

  HOPGT_SHARED Segment segment(int64_t index) const {
    const int64_t* row = segments.at<int64_t>(index);
    return {row[0], row[1], row[2], row[3]};
  }

  HOPGT_SHARED int64_t count(int64_t query) const { return counts.at<int64_t>()[query]; }

  int64_t most_neighbors(Segment segment) const {
    int64_t most = 0;
    for (int64_t query = segment.y_begin; query < segment.y_end; ++query) {
      most = count(query) > most ? count(query) : most;
    }
    return most;
  }

  // Whether a squared distance could be infinite. No filter's bound holds then.
  HOPGT_SHARED bool may_overflow() const { return !cosine && magnitude > 0x1p480; }

  HOPGT_SHARED bool can_filter() const { return !may_overflow() && width <= 1 << 24; }

  // A power of two that brings the features into the range where a filter can square them in
  // float32. Its cap keeps what underflows in an exact distance far below kNegligible.
  double filter_scale() const {
    return cosine ? 1 : std::ldexp(1.0, 46 - std::ilogb(std::fmax(magnitude, 0x1p-354)));
  }

  double scaled_reach() const { return reach * filter_scale() * filter_scale(); }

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

HOPGT_SHARED int64_t original_row(const View& ids, int64_t row) {
  return ids ? ids.at<int64_t>()[row] : row;
}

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

// `Real` is a double or a vector of them. A zero vector's dot product is zero, which gives 1.
template <class Real>
HOPGT_SHARED Real cosine_distance(Real dot, Real norm, double other_norm) {
  const Real norms = unfused_product(norm, other_norm - Real{});
  return 1 - dot / (norms == 0 ? norms + 1 : norms);
}

// The factor that makes a row a unit vector, or 0 for a zero row.
HOPGT_SHARED double normalizer(double norm) { return norm == 0 ? 0 : 1 / norm; }

// The filter's centre is the median of three means of a few rows, which outliers do not move far.
constexpr int kCentreSamples = 12;

HOPGT_SHARED int64_t sampled_point(int sample, int64_t points) {
  return (2 * sample + 1) * points / (2 * kCentreSamples);
}

template <class ValueOfSample>
HOPGT_SHARED double typical_value(ValueOfSample value) {
  double a = 0, b = 0, c = 0;
  for (int i = 0; i < kCentreSamples; i += 3) a += value(i), b += value(i + 1), c += value(i + 2);
  const double low = a < b ? a : b, high = a < b ? b : a;
  return (c < low ? low : c > high ? high : c) / (kCentreSamples / 3);
}

// The filter rounds each row (normalised for the cosine, centred, scaled) to a scale factor, its
// unit, times an integer vector of this norm. The integers fit int16, and their dot products int32.
// A GPU rounds to float16 instead.
constexpr double kIntegerNorm = 32000;
constexpr float kNegligible = 0x1p-40f;  // Shorter rows become zero, so that nothing underflows.

HOPGT_SHARED float integer_unit(double squared_norm) {
  const double norm = sqrt(squared_norm);
  return norm < kNegligible / 2 ? 0 : static_cast<float>(norm * (1 / kIntegerNorm));
}

// A zero vector is at cosine distance 1 from all others: a unit vector on an axis of its own.
HOPGT_SHARED float rounded_squared_norm(double unit, double sum, bool has_own_axis) {
  return static_cast<float>(unit * unit * sum + has_own_axis);
}

// How far the filter's estimates can misorder points. docs/knn.md derives the formula.
class Margin {
 public:
  static Margin for_int16(const Problem& problem) {
    const double error = 0.501 * std::sqrt(problem.width);
    return {problem, error / (kIntegerNorm - error), 0};
  }

  // Tensor cores truncate their sums. This allows each term twice the error that they make.
  static Margin for_float16(const Problem& problem) {
    return {problem, 1.001 * 0x1p-11, 0x1p-23 * problem.width};
  }

  // For estimates whose errors, together, are at most a factor and a term.
  Margin(float growth, float slack) : growth_(growth), slack_(slack) {}

  // No point whose estimate is above the result ranks before one whose estimate is at most
  // `estimate`. `norm` is that of the rounded query.
  HOPGT_SHARED float widen(float estimate, float norm) const {
    const float noise = noise_ * norm * norm;
    const float distance = sqrtf((estimate > 0 ? estimate : 0) + noise);
    const float reach = distance + rounding_ * (distance + 4 * norm) + floor_;
    return (reach * reach + noise) * growth_ + slack_;
  }

  // No point whose estimate is above the result is within `reach`, which is in the same units.
  HOPGT_SHARED float first_threshold(double reach, float norm) const {
    return reach < 0x1p124 ? fminf(widen(static_cast<float>(reach), norm), FLT_MAX) : FLT_MAX;
  }

 private:
  // A row moves by `rounding` of its norm. Inexact dot products move an estimate by `summing` of
  // the two rows' summed norms, squared.
  Margin(const Problem& problem, double rounding, double summing)
      : rounding_(rounding),
        noise_(19 * 0x1p-24 + 4.5 * summing),
        floor_(4 * kNegligible + (problem.cosine ? std::sqrt(0x1p-47 * (problem.width + 8)) : 0)),
        growth_((1 + 0x1p-16) * (1 + 9 * summing) / (1 - 9 * summing) / std::pow(1 - rounding, 2)) {
    if (!problem.can_filter() || 9 * summing > 0.5) growth_ = INFINITY;
  }

  float rounding_ = 0, noise_ = 0, floor_ = 0, growth_, slack_ = 0;
};

}  // namespace hopgt::knn
