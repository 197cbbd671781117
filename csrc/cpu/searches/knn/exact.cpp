#include "cpu/searches/knn/exact.h"

#include "cpu/parallel.h"
#include "cpu/searches/knn/half_precision.h"

namespace hopgt::knn {
namespace {

// Lane i is Σ_f term(rows[i][f], query[f]). The terms are computed along the rows and transposed,
// so that each lane adds its own in order.
template <class Stored, class Real, class Term>
HOPGT_INLINE Doubles sum_in_order(const Stored* const (&rows)[kDoubles], const Real* query,
                                  int64_t width, Term term) {
  Doubles sums = {};
  int64_t feature = 0;
  for (; feature + kDoubles <= width; feature += kDoubles) {
    const Doubles of_query = load_doubles(query + feature);
    Doubles terms[kDoubles];
#pragma GCC unroll 8
    for (int i = 0; i < kDoubles; ++i) terms[i] = term(load_doubles(rows[i] + feature), of_query);
    transpose(terms);
#pragma GCC unroll 8
    for (int i = 0; i < kDoubles; ++i) sums += terms[i];
  }
  for (; feature < width; ++feature) {
    Doubles column = {};
#pragma GCC unroll 8
    for (int i = 0; i < kDoubles; ++i) column[i] = rows[i][feature];
    sums += term(column, splat<Doubles>(query[feature]));
  }
  return sums;
}

template <class Real>
Doubles squared_norms(const Real* const (&rows)[kDoubles], int64_t width) {
  return sum_in_order(rows, rows[0], width,
                      [](Doubles a, Doubles) { return unfused_product(a, a); });
}

std::vector<double> norms_of(const View& matrix, int64_t begin, int64_t size, int threads) {
  constexpr int64_t kRows = 256;
  std::vector<double> norms(size);
  parallel_for(ceil_div(size, kRows), threads, [&](int64_t task, int) {
    with_real_type(matrix, [&]<class Real>(Real) {
      const int64_t end = std::min(size, (task + 1) * kRows);
      for (int64_t first = task * kRows; first < end; first += kDoubles) {
        const Real* rows[kDoubles];
        for (int i = 0; i < kDoubles; ++i) {
          rows[i] = matrix.at<Real>(begin + std::min(first + i, end - 1));
        }
        const Doubles sums = squared_norms(rows, matrix.shape[1]);
        for (int i = 0; i < kDoubles && first + i < end; ++i) norms[first + i] = std::sqrt(sums[i]);
      }
    });
  });
  return norms;
}

}  // namespace

Graph::Graph(const Problem& problem, Segment segment, int threads, bool keeps_norms)
    : problem(problem), segment(segment), points(segment.points()), queries(segment.queries()) {
  if (!problem.cosine) return;
  if (keeps_norms) point_norms_ = norms_of(problem.x.values, segment.x_begin, points, threads);
  if (problem.is_self) return;
  query_norms_ = norms_of(problem.y.values, segment.y_begin, queries, threads);
}

void Graph::position(Side side, int64_t index, double* out) const {
  const double factor = normalizer(side, index);
  with_real_type(problem.x.values, [&]<class Real>(Real) {
    const Real* const values = row<Real>(side, index);
    for (int64_t f = 0; f < problem.width; ++f) out[f] = values[f] * factor;
  });
}

void Graph::measure(int64_t query, const int32_t* points, int64_t size, double* distances) const {
  with_stored_type(problem.x.values, [&]<class Stored>(Stored) {
    const auto* const of_query = row<Computed<Stored>>(Side::kQueries, query);
    for (int64_t first = 0; first < size; first += kDoubles) {
      const Stored* rows[kDoubles];
      for (int i = 0; i < kDoubles; ++i) {
        rows[i] = row<Stored>(Side::kPoints, points[std::min(first + i, size - 1)]);
      }
      const auto product = [](Doubles a, Doubles b) { return unfused_product(a, b); };
      const auto square = [](Doubles a, Doubles b) { return unfused_product(a - b, a - b); };
      if (!problem.cosine) {
        store(distances + first, sum_in_order(rows, of_query, problem.width, square));
        continue;
      }
      Doubles norms = point_norms_.empty() ? squared_norms(rows, problem.width) : Doubles{};
      for (int i = 0; i < kDoubles; ++i) {
        norms[i] = point_norms_.empty() ? std::sqrt(norms[i])
                                        : point_norms_[points[std::min(first + i, size - 1)]];
      }
      const Doubles dots = sum_in_order(rows, of_query, problem.width, product);
      store(distances + first, cosine_distance(dots, norms, norm(Side::kQueries, query)));
    }
  });
}

void Graph::offer(int64_t query, const int32_t* points, int size, Nearest& nearest) const {
  double distances[Nearest::kBurst];
  measure(query, points, size, distances);
  for (int i = 0; i < size; ++i) nearest.add({distances[i], points[i]});
}

void Graph::scan(int64_t query, int64_t begin, int64_t end, Nearest& nearest) const {
  constexpr int kBurst = Nearest::kBurst;
  int32_t burst[kBurst];
  for (int64_t first = begin; first < end; first += kBurst) {
    int size = 0;
    for (int64_t point = first; point < std::min(first + kBurst, end); ++point) {
      burst[size] = static_cast<int32_t>(point);
      size += point != skipped(query);
    }
    nearest.trim_if_full();
    offer(query, burst, size, nearest);
  }
}

}  // namespace hopgt::knn
