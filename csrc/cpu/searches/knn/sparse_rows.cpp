#include "cpu/searches/knn/sparse_rows.h"

#include <algorithm>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/searches/knn/types.h"

namespace hopgt::knn {
namespace {

template <class Real, class Visit>
void for_each_nonzero(const Real* row, int64_t width, Visit visit) {
  using V = simd::Vec<Real>;
  constexpr int kLanes = simd::kLanes<Real>;
  int64_t first = 0;
  for (; first + 64 <= width; first += 64) {
    uint64_t zeros = 0;
    for (int i = 0; i < 64; i += kLanes) {
      const V values = load<V>(row + first + i);
      zeros |= uint64_t{at_most(simd::max(values, -values), V{})} << i;
    }
    for (uint64_t bits = ~zeros; bits != 0; bits &= bits - 1) visit(first + std::countr_zero(bits));
  }
  for (; first < width; ++first) {
    if (row[first] != 0) visit(first);
  }
}

using Entries = std::span<const SparseRows::Entry>;

double sum_in_order(Entries a, Entries b, auto term) {
  double sum = 0;
  size_t i = 0, j = 0;
  while (i < a.size() && j < b.size()) {
    const bool in_a = a[i].index <= b[j].index, in_b = b[j].index <= a[i].index;
    sum += term(a[i].value * in_a, b[j].value * in_b);
    i += in_a;
    j += in_b;
  }
  for (const auto& entry : i < a.size() ? a.subspan(i) : b.subspan(j)) sum += term(entry.value, 0);
  return sum;
}

}  // namespace

SparseRows::SparseRows(const Features& features, int threads) {
  const View& values = features.values;
  with_real_type(values, [&]<class Real>(Real) {
    if (features.row_starts) {
      const int64_t* const row_starts = features.row_starts.at<int64_t>();
      starts.assign(row_starts, row_starts + features.row_starts.shape[0]);
      entries.resize(values.shape[0]);
      for (int64_t i = 0; i < values.shape[0]; ++i) {
        entries[i] = {*features.columns.at<int64_t>(i), *values.at<Real>(i)};
      }
      return;
    }
    const int64_t rows = values.shape[0], width = values.shape[1];
    const int64_t task_rows = ceil_div<int64_t>(1 << 18, width);
    std::vector<std::vector<Entry>> parts(ceil_div(rows, task_rows));
    starts.resize(rows + 1);
    parallel_for(parts.size(), threads, [&](int64_t task, int) {
      std::vector<Entry> part;
      for (int64_t row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
        const Real* const dense = values.at<Real>(row);
        const size_t before = part.size();
        for_each_nonzero(dense, width, [&](int64_t f) { part.push_back({f, dense[f]}); });
        starts[row + 1] = part.size() - before;
      }
      parts[task] = std::move(part);
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    entries.reserve(starts.back());
    for (const auto& part : parts) entries.insert(entries.end(), part.begin(), part.end());
  });
}

SparseRows SparseRows::transposed(int64_t width) const {
  SparseRows columns;
  columns.starts.assign(width + 1, 0);
  for (const Entry& entry : entries) ++columns.starts[entry.index + 1];
  std::partial_sum(columns.starts.begin(), columns.starts.end(), columns.starts.begin());
  columns.entries.resize(entries.size());
  std::vector<int64_t> next = columns.starts;
  for (int64_t row = 0; row < size(); ++row) {
    for (const Entry& entry : (*this)[row])
      columns.entries[next[entry.index]++] = {row, entry.value};
  }
  return columns;
}

std::vector<double> SparseRows::squared_norms() const {
  std::vector<double> sums(size());
  for (int64_t row = 0; row < size(); ++row) sums[row] = squared_distance((*this)[row], {});
  return sums;
}

double sampled_density(const View& matrix) {
  const int64_t rows = matrix.shape[0], samples = std::min<int64_t>(rows, 8 + rows / 256);
  int64_t nonzeros = 0;
  with_real_type(matrix, [&]<class Real>(Real) {
    for (int64_t sample = 0; sample < samples; ++sample) {
      const Real* const row = matrix.at<Real>(sample * rows / samples);
      nonzeros += std::count_if(row, row + matrix.shape[1], [](Real value) { return value != 0; });
    }
  });
  return static_cast<double>(nonzeros) / (samples * matrix.shape[1]);
}

double dot(Entries a, Entries b) {
  return sum_in_order(a, b, [](double x, double y) { return unfused_product(x, y); });
}

double squared_distance(Entries a, Entries b) {
  return sum_in_order(a, b, [](double x, double y) { return unfused_product(x - y, x - y); });
}

}  // namespace hopgt::knn
