// The route for bags of words. An inverted index gives a query's dot products with the points that
// share a feature with it. Among the others, those of the smallest norms are the nearest.
#include <numeric>

#include "cpu/knn/routes.h"
#include "cpu/knn/sparse_rows.h"
#include "cpu/parallel.h"

namespace hopgt::knn {
namespace {

using Entry = SparseRows::Entry;

// The value of the lowest bit that is set in any entry.
double finest_bit(const SparseRows& rows) {
  double finest = kInfinity<double>;
  for (const Entry& entry : rows.entries) {
    const double size = std::abs(entry.value);
    const uint64_t bits = std::bit_cast<uint64_t>(size);
    const double cleared = bits << 12 ? std::bit_cast<double>(bits & (bits - 1)) : 0;
    if (size != 0) finest = std::min(finest, size - cleared);
  }
  return finest;
}

// A thread's dot products with the points of one graph.
struct alignas(64) Products {
  std::vector<double> dots;
  std::vector<uint8_t> is_touched;
  std::vector<int32_t> touched;
};

class InvertedIndex {
 public:
  InvertedIndex(const Problem& problem, const SparseRows& x, const SparseRows& y)
      : problem_(problem),
        x_(x),
        y_(y),
        postings_(x.transposed(problem.width)),
        x_norms_(x.squared_norms()),
        y_norms_(y.squared_norms()),
        by_norm_(x.size()) {
    std::iota(by_norm_.begin(), by_norm_.end(), 0);
    if (problem.cosine) {
      for (double& norm : x_norms_) norm = std::sqrt(norm);
      for (double& norm : y_norms_) norm = std::sqrt(norm);
      return;
    }
    for (int64_t graph = 0; graph < problem.segments.shape[0]; ++graph) {
      const Segment segment = problem.segment(graph);
      std::stable_sort(by_norm_.begin() + segment.x_begin, by_norm_.begin() + segment.x_end,
                       [&](int32_t a, int32_t b) { return x_norms_[a] < x_norms_[b]; });
    }
    // Nothing is rounded if all sums are small multiples of one power of two, as with counts.
    const double largest = std::max(*std::max_element(x_norms_.begin(), x_norms_.end()),
                                    *std::max_element(y_norms_.begin(), y_norms_.end()));
    const double finest = std::min(finest_bit(x), finest_bit(y));
    if (finest > 0x1p-500 && largest <= 0x1p50 * finest * finest) return;
    // The estimate and the exact sum each round at most `width` times, by a share of the norms.
    error_ = 0x1p-50 * (problem.width + 4);
  }

  // The number of products in a search of all points by all queries.
  double work() const {
    double products = 0;
    for (const Entry& entry : y_.entries) products += postings_[entry.index].size();
    return products;
  }

  void search(Segment segment, int64_t query, Products& products, Nearest& nearest) const {
    const int64_t k = problem_.count(query), first = segment.x_begin;
    const int64_t skipped = problem_.skip_self ? query : -1;
    const auto settle = [&](int64_t point) {
      nearest.offer({squared_distance(x_[point], y_[query]), point});
    };
    nearest.reset(k);
    if (problem_.may_overflow()) {
      for (int64_t point = first; point < segment.x_end; ++point) {
        if (point != skipped) settle(point);
      }
      return;
    }
    const std::span<const int32_t> touched = multiply(segment, query, products);
    const double norm = y_norms_[query];
    // The distance, moved by `error` times its bound.
    const auto estimate = [&](int64_t point, double error) {
      const double dot = products.dots[point - first];
      if (problem_.cosine) return cosine_distance(dot, x_norms_[point], norm);
      return (norm + x_norms_[point]) * (1 + error) - 2 * dot;
    };
    // Visits the points that share no feature, nearest first, until `visit` declines one.
    const auto for_untouched = [&](auto visit) {
      for (int64_t place = first; place < segment.x_end; ++place) {
        const int64_t point = by_norm_[place];
        if (!products.is_touched[point - first] && point != skipped && !visit(point)) return;
      }
    };
    int64_t wanted = k;
    for_untouched([&](int64_t point) {
      nearest.offer({estimate(point, error_), point});
      return --wanted > 0;
    });
    for (const int64_t point : touched) {
      if (point != skipped) nearest.offer({estimate(point, error_), point});
    }
    if (error_ > 0) {
      constexpr double kUnderflow = 0x1p-1000;
      const double cutoff = nearest.trim().back().distance + kUnderflow;
      const auto settle_if_near = [&](int64_t point) {
        const bool is_near = estimate(point, -error_) <= cutoff;
        if (is_near && point != skipped) settle(point);
        return is_near;
      };
      nearest.reset(k);
      for_untouched(settle_if_near);
      for (const int64_t point : touched) settle_if_near(point);
    }
    for (const int64_t point : touched) {
      products.dots[point - first] = 0;
      products.is_touched[point - first] = 0;
    }
  }

 private:
  // Adds up the dot products, each in feature order, and lists the points that have one.
  std::span<const int32_t> multiply(Segment segment, int64_t query, Products& products) const {
    if (std::ssize(products.dots) < segment.points()) {
      products.dots.resize(segment.points());
      products.is_touched.resize(segment.points());
      products.touched.resize(segment.points() + 1);
    }
    double* const dots = products.dots.data();
    uint8_t* const is_touched = products.is_touched.data();
    int32_t* const touched = products.touched.data();
    size_t size = 0;
    for (const Entry word : y_[query]) {
      const std::span<const Entry> posting = postings_[word.index];
      auto entry = std::partition_point(posting.begin(), posting.end(), [&](const Entry& other) {
        return other.index < segment.x_begin;
      });
      for (; entry != posting.end() && entry->index < segment.x_end; ++entry) {
        const int64_t place = entry->index - segment.x_begin;
        dots[place] += unfused_product(entry->value, word.value);
        touched[size] = static_cast<int32_t>(entry->index);
        size += !std::exchange(is_touched[place], 1);
      }
    }
    return {touched, size};
  }

  const Problem& problem_;
  const SparseRows &x_, &y_;
  const SparseRows postings_;
  std::vector<double> x_norms_, y_norms_;  // Squared, unless for the cosine distance.
  std::vector<int32_t> by_norm_;           // Within each graph. By index for the cosine distance.
  double error_ = 0;
};

bool looks_sparse(const Problem& problem) {
  return problem.width >= 32 && problem.y.values.shape[0] > 3 &&
         sampled_density(problem.x.values) < 0.1;
}

}  // namespace

bool try_search_sparse(const Problem& problem, Team team) {
  const bool is_dense = !problem.x.row_starts;
  if (is_dense && !looks_sparse(problem)) return false;
  const SparseRows x(problem.x, team.size());
  const SparseRows other = problem.is_self ? SparseRows() : SparseRows(problem.y, team.size());
  const SparseRows& y = problem.is_self ? x : other;
  const InvertedIndex index(problem, x, y);
  // A product in the index takes as long as this many in a tile.
  constexpr double kSlowdown = 128;
  if (is_dense && kSlowdown * index.work() > 1.0 * x.size() * y.size() * problem.width)
    return false;

  constexpr int64_t kQueries = 32;
  std::vector<Segment> tasks;
  for (int64_t graph = 0; graph < problem.segments.shape[0]; ++graph) {
    const Segment whole = problem.segment(graph);
    for (int64_t begin = whole.y_begin; begin < whole.y_end; begin += kQueries) {
      tasks.push_back({whole.x_begin, whole.x_end, begin, std::min(begin + kQueries, whole.y_end)});
    }
  }
  std::vector<Products> products(team.size());
  parallel_for(tasks.size(), team.size(), [&](int64_t task, int thread) {
    for (int64_t query = tasks[task].y_begin; query < tasks[task].y_end; ++query) {
      if (problem.count(query) == 0) continue;
      index.search(tasks[task], query, products[thread], team[thread]);
      team[thread].write(problem, query, 0);
    }
  });
  return true;
}

}  // namespace hopgt::knn
