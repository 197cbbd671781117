// Features as lists of their non-zero entries.
#pragma once

#include <span>
#include <vector>

#include "cpu/searches/knn/knn.h"

namespace hopgt::knn {

struct SparseRows {
  struct Entry {
    int64_t index;
    double value;
  };

  SparseRows() = default;
  SparseRows(const Features& features, int threads);

  int64_t size() const { return starts.size() - 1; }

  std::span<const Entry> operator[](int64_t row) const {
    return {entries.data() + starts[row], entries.data() + starts[row + 1]};
  }

  SparseRows transposed(int64_t width) const;

  // Summed in feature order, as the exact distances are.
  std::vector<double> squared_norms() const;

  std::vector<int64_t> starts = {0};
  std::vector<Entry> entries;
};

// The share of non-zeros in a sample of the rows of a dense matrix.
double sampled_density(const View& matrix);

// Exact. Skipping the features where both are zero changes no rounding.
double dot(std::span<const SparseRows::Entry> a, std::span<const SparseRows::Entry> b);
double squared_distance(std::span<const SparseRows::Entry> a, std::span<const SparseRows::Entry> b);

}  // namespace hopgt::knn
