// Rows rounded to int16, whose dot products are exact and twice as fast as those of float32.
#pragma once

#include "cpu/searches/knn/shortlists.h"

namespace hopgt::knn {

// The rows `ids` of a graph, less `centre`, each as a scale times a vector of integers. They are
// numbered by their place in `ids`. Rows past the end are infinitely far away.
class Quantized {
 public:
  Quantized(const Graph& graph, Side side, std::span<const int32_t> ids,
            const std::vector<double>& centre, int threads);

  int64_t size() const { return size_; }
  const int32_t* ids() const { return ids_.data(); }
  int32_t id(int64_t row) const { return ids_[row]; }

  Shortlists shortlists(const Graph& graph, int64_t first, int64_t size) const {
    return {graph, std::span(ids_).subspan(first, size), Margin::for_int16(graph.problem),
            &squared_norms_[first]};
  }

  // Estimates the squared distances from kTileRows rows, starting at `row`, to the rows
  // [begin, end) of `points`. Both ends are multiples of kFloats.
  void estimate(int64_t row, const Quantized& points, int64_t begin, int64_t end, float* out,
                int64_t out_stride) const;

 private:
  template <int Vectors>
  void estimate_tile(int64_t row, const Quantized& points, int64_t column, float* out,
                     int64_t out_stride) const;

  int64_t size_;
  std::vector<int32_t> ids_;        // Padded, as the rows are.
  int64_t pairs_;                   // Of features.
  std::unique_ptr<Ints[]> panels_;  // [rows / kFloats, pairs_], a lane a row.
  std::unique_ptr<float[]> scales_, squared_norms_;
};

}  // namespace hopgt::knn
