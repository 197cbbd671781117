#include "cpu/searches/knn/quantized.h"

#include "cpu/parallel.h"

namespace hopgt::knn {
namespace {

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

Quantized::Quantized(const Graph& graph, Side side, std::span<const int32_t> ids,
                     const std::vector<double>& centre, int threads)
    : size_(ids.size()), ids_(round_up(size_, kTileColumns)) {
  std::ranges::copy(ids, ids_.begin());
  const Problem& problem = graph.problem;
  const int64_t rows = size();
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
      bool has_own_axis[kFloats] = {};
      for (int i = 0; i < kFloats && first + i < rows; ++i) {
        const double factor = graph.normalizer(side, ids[first + i]);
        has_own_axis[i] = factor == 0;
        with_real_type(problem.x.values, [&]<class Real>(Real) {
          sums[i] = centre_row(graph.row<Real>(side, ids[first + i]), width, factor, centre.data(),
                               scale, centred.data() + i * padded_width);
        });
      }
      for (int i = 0; i < kFloats; ++i) {
        const float unit = scales_[first + i] = integer_unit(sums[i]);
        factors[i] = unit == 0 ? 0 : 1.0 / unit;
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
        const float squared =
            rounded_squared_norm(scales_[first + i], integer_sums[i], has_own_axis[i]);
        squared_norms_[first + i] = first + i < rows ? squared : kInfinity<float>;
      }
    }
  });
}

template <int Vectors>
HOPGT_INLINE void Quantized::estimate_tile(int64_t row, const Quantized& points, int64_t column,
                                           float* out, int64_t out_stride) const {
  const int64_t pairs = pairs_;
  const auto* rows = reinterpret_cast<const int32_t*>(&panels_[row / kFloats * pairs]);
  rows += row % kFloats;
  const Ints* const columns = &points.panels_[column / kFloats * pairs];
  Ints dots[kTileRows][Vectors] = {};
  for (int64_t pair = 0; pair < pairs; ++pair) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Ints of_row = splat<Ints>(rows[pair * kFloats + r]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) dots[r][v] += dot_pairs(of_row, columns[v * pairs + pair]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    const int64_t first = column + v * kFloats;
    const Floats scales = load<Floats>(&points.scales_[first]) * -2;
    const Floats squared_norms = load<Floats>(&points.squared_norms_[first]);
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      const Floats dot = __builtin_convertvector(dots[r][v], Floats);
      store(out + r * out_stride + v * kFloats,
            dot * (scales * scales_[row + r]) + (squared_norms + squared_norms_[row + r]));
    }
  }
}

void Quantized::estimate(int64_t row, const Quantized& points, int64_t begin, int64_t end,
                         float* out, int64_t out_stride) const {
  int64_t column = begin;
  const int64_t filled = std::min(end, round_up(points.size(), kFloats));
  for (; column + kTileColumns <= filled; column += kTileColumns) {
    estimate_tile<kTileVectors>(row, points, column, out + (column - begin), out_stride);
  }
  for (; column < filled; column += kFloats) {
    estimate_tile<1>(row, points, column, out + (column - begin), out_stride);
  }
  for (; column < end; column += kFloats) {
    for (int r = 0; r < kTileRows; ++r) {
      store(out + r * out_stride + (column - begin), splat<Floats>(kInfinity<float>));
    }
  }
}

}  // namespace hopgt::knn
