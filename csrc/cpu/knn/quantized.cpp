#include "cpu/knn/quantized.h"

#include "cpu/parallel.h"

namespace hopgt::knn {
namespace {

// The norm of a row's integers, before rounding. They fit int16, and their products int32.
constexpr double kIntegerNorm = 32000;

// What a row is multiplied by before it is centred.
double normalizer(const Graph& graph, Side side, int64_t row) {
  if (!graph.problem.cosine) return 1;
  const double norm = side == Side::kPoints ? graph.point_norm(row) : graph.query_norm(row);
  return norm == 0 ? 0 : 1 / norm;
}

// Writes (row * factor - centre) * scale, and gives its squared norm.
template <class Real>
double centre_row(const Real* row, int64_t width, double factor, const double* centre, double scale,
                  double* out) {
  Doubles sums = {};
  int64_t f = 0;
  for (; f + kDoubles <= width; f += kDoubles) {
    const Doubles value = (load_doubles(row + f) * factor - load<Doubles>(centre + f)) * scale;
    store(out + f, value);
    sums += value * value;
  }
  double sum = simd::reduce_sum(sums);
  for (; f < width; ++f) {
    out[f] = (row[f] * factor - centre[f]) * scale;
    sum += out[f] * out[f];
  }
  return sum;
}

constexpr int even_lane(int i) { return 2 * i; }
constexpr int odd_lane(int i) { return 2 * i + 1; }

// Rounds 2 * kFloats values to the nearest int16.
HOPGT_INLINE Ints round_to_pairs(const double* values, double factor) {
  constexpr double kRound = 0x1.8p52;  // Adding it leaves an integer in the low bits.
  const auto low_words = [&](int part) {
    const Doubles a = load<Doubles>(values + part * kFloats) * factor + kRound;
    const Doubles b = load<Doubles>(values + part * kFloats + kDoubles) * factor + kRound;
    return simd::shuffle<even_lane>((Ints)a, (Ints)b);
  };
  const Ints a = low_words(0), b = low_words(1);
  return (simd::shuffle<even_lane>(a, b) & 0xFFFF) | simd::shuffle<odd_lane>(a, b) << 16;
}

}  // namespace

std::vector<double> typical_point(const Graph& graph) {
  // The median of three means, of rows spread over the graph.
  constexpr int kRows = 4;
  const int64_t width = graph.problem.width;
  std::vector<double> means(3 * width);
  with_real_type(graph.problem.x.values, [&]<class Real>(Real) {
    for (int sample = 0; sample < 3 * kRows; ++sample) {
      const int64_t point = (2 * sample + 1) * graph.points / (6 * kRows);
      const Real* row = graph.problem.x.values.at<Real>(graph.segment.x_begin + point);
      const double weight = normalizer(graph, Side::kPoints, point) / kRows;
      for (int64_t f = 0; f < width; ++f) means[sample % 3 * width + f] += row[f] * weight;
    }
  });
  for (int64_t f = 0; f < width; ++f) {
    const double a = means[f], b = means[width + f], c = means[2 * width + f];
    means[f] = std::max(std::min(a, b), std::min(std::max(a, b), c));
  }
  means.resize(width);
  return means;
}

Margin Quantized::margin(const Problem& problem) {
  // Each integer is off by a half at most, and an estimate rounds four times.
  const double error = 0.501 * std::sqrt(problem.width);
  return Margin(problem, error / (kIntegerNorm - error), 4.1f * Margin::kRoundoff);
}

Quantized::Quantized(const Graph& graph, Side side, const std::vector<double>& centre,
                     int threads) {
  const Problem& problem = graph.problem;
  const bool is_points = side == Side::kPoints;
  const View& matrix = is_points ? problem.x.values : problem.y.values;
  const int64_t first_row = is_points ? graph.segment.x_begin : graph.segment.y_begin;
  const int64_t rows = is_points ? graph.points : graph.queries;
  const int64_t padded_rows = round_up(rows, kTileColumns), width = problem.width;
  const int64_t padded_width = round_up(width, 2 * kFloats);
  pairs_ = ceil_div<int64_t>(width, 2);
  panels_ = allocate<Ints>(padded_rows / kFloats * pairs_);
  scales_ = allocate<float>(padded_rows);
  squared_norms_ = allocate<float>(padded_rows);
  const double scale = problem.filter_scale();

  const int64_t task_rows = round_up(ceil_div<int64_t>(1 << 15, width + 16), kFloats);
  parallel_for(ceil_div(padded_rows, task_rows), threads, [&](int64_t task, int) {
    std::vector<double> centred(kFloats * padded_width);
    const int64_t end = std::min(padded_rows, (task + 1) * task_rows);
    for (int64_t first = task * task_rows; first < end; first += kFloats) {
      double sums[kFloats] = {}, factors[kFloats];
      float extra[kFloats];
      for (int i = 0; i < kFloats; ++i) {
        extra[i] = kInfinity<float>;
        if (first + i >= rows) continue;
        const double factor = normalizer(graph, side, first + i);
        // A zero vector is at cosine distance 1 from all: a unit vector on an axis of its own.
        extra[i] = factor == 0;
        with_real_type(matrix, [&]<class Real>(Real) {
          sums[i] = centre_row(matrix.at<Real>(first_row + first + i), width, factor, centre.data(),
                               scale, &centred[i * padded_width]);
        });
      }
      for (int i = 0; i < kFloats; ++i) {
        const double norm = std::sqrt(sums[i]);
        const bool negligible = norm < Margin::kNegligible / 2;
        scales_[first + i] = negligible ? 0 : static_cast<float>(norm / kIntegerNorm);
        factors[i] = negligible ? 0 : 1.0 / scales_[first + i];
      }
      Ints* const panel = &panels_[first / kFloats * pairs_];
      Ints integer_sums = {};
      for (int64_t pair = 0; pair < pairs_; pair += kFloats) {
        Ints square[kFloats];
        for (int i = 0; i < kFloats; ++i) {
          square[i] = round_to_pairs(&centred[i * padded_width + 2 * pair], factors[i]);
        }
        transpose(square);
        for (int i = 0; i < std::min<int64_t>(kFloats, pairs_ - pair); ++i) {
          panel[pair + i] = square[i];
          integer_sums += dot_pairs(square[i], square[i]);
        }
      }
      for (int i = 0; i < kFloats; ++i) {
        const double step = scales_[first + i];
        squared_norms_[first + i] = static_cast<float>(step * step * integer_sums[i] + extra[i]);
      }
    }
  });
}

void Quantized::estimate(int64_t row, const Quantized& points, int64_t begin, int64_t end,
                         float* out, int64_t out_stride) const {
  const int64_t pairs = pairs_;
  const auto* rows = reinterpret_cast<const int32_t*>(&panels_[row / kFloats * pairs]);
  rows += row % kFloats;
  for (int64_t column = begin; column < end; column += kTileColumns) {
    const Ints* const columns = &points.panels_[column / kFloats * pairs];
    Ints dots[kTileRows][kTileVectors] = {};
    for (int64_t pair = 0; pair < pairs; ++pair) {
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        const Ints of_row = splat<Ints>(rows[pair * kFloats + r]);
#pragma GCC unroll 8
        for (int v = 0; v < kTileVectors; ++v) {
          dots[r][v] += dot_pairs(of_row, columns[v * pairs + pair]);
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t first = column + v * kFloats;
      const Floats scales = load<Floats>(&points.scales_[first]) * -2;
      const Floats squared_norms = load<Floats>(&points.squared_norms_[first]);
#pragma GCC unroll 8
      for (int r = 0; r < kTileRows; ++r) {
        const Floats dot = __builtin_convertvector(dots[r][v], Floats);
        store(out + r * out_stride + first - begin,
              dot * (scales * scales_[row + r]) + (squared_norms + squared_norms_[row + r]));
      }
    }
  }
}

}  // namespace hopgt::knn
