// Rows rounded to int16, whose products are exact and twice as fast as those of float32.
#pragma once

#include "cpu/knn/exact.h"

namespace hopgt::knn {

// The register tile.
constexpr int kTileRows = 4, kTileVectors = simd::kRegisters / 8;
constexpr int kTileColumns = kTileVectors * kFloats;

enum class Side { kPoints, kQueries };

// A centre for the points, which a few outliers do not move far. For the cosine distance it is
// that of the normalised points.
std::vector<double> typical_point(const Graph& graph);

// Row i is scales[i] times a vector of integers. Rows past the end are infinitely far away.
class Quantized {
 public:
  Quantized(const Graph& graph, Side side, const std::vector<double>& centre, int threads);

  static Margin margin(const Problem& problem);

  float norm(int64_t row) const { return std::sqrt(squared_norms_[row]); }

  // Estimates the squared distances from kTileRows rows, starting at `row`, to the rows
  // [begin, end) of `points`. Both ends are multiples of kTileColumns.
  void estimate(int64_t row, const Quantized& points, int64_t begin, int64_t end, float* out,
                int64_t out_stride) const;

 private:
  int64_t pairs_;                   // Of features.
  std::unique_ptr<Ints[]> panels_;  // [rows / kFloats, pairs_], a lane a row.
  std::unique_ptr<float[]> scales_, squared_norms_;
};

}  // namespace hopgt::knn
