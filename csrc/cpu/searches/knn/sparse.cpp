// The route for bags of words. An inverted index gives a query's dot products with the points that
// share a feature with it. Among the others, those of the smallest norms are the nearest.
#include <numeric>

#include "cpu/searches/knn/routes.h"
#include "cpu/searches/knn/sparse_rows.h"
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

// A thread's dot products of one query with the points of one graph. They are zero between queries.
class alignas(64) Products {
 public:
  // Looks up the query's words, and counts the products to come.
  int64_t find_postings(const SparseRows& postings, std::span<const Entry> query, Segment segment) {
    if (std::ssize(is_touched) < segment.points()) {
      dots.resize(segment.points() + kDoubles);
      is_touched.resize(segment.points());
      touched.resize(segment.points() + 1);
    }
    first_point_ = segment.x_begin;
    words_.clear();
    int64_t count = 0;
    for (const Entry word : query) {
      const std::span<const Entry> all = postings[word.index];
      const auto from = [&](int64_t point) {
        return std::partition_point(all.begin(), all.end(),
                                    [&](Entry e) { return e.index < point; });
      };
      words_.push_back({word.value, {from(segment.x_begin), from(segment.x_end)}});
      count += words_.back().postings.size();
    }
    return count;
  }

  // Calls visit(place in the graph, product) for each product, in feature order.
  template <class Visit>
  void for_each(Visit visit) const {
    const int64_t first_point = first_point_;
    for (const auto [value, postings] : words_) {
#pragma GCC unroll 4
      for (const Entry entry : postings) {
        visit(entry.index - first_point, unfused_product(entry.value, value));
      }
    }
  }

  std::vector<double> dots;
  std::vector<uint8_t> is_touched;
  std::vector<int32_t> touched;

 private:
  struct Word {
    double value;
    std::span<const Entry> postings;
  };

  int64_t first_point_;
  std::vector<Word> words_;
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
    x_norms_.resize(x.size() + kDoubles);  // Sweeps read whole vectors.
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
    nearest.reset(problem_.count(query));
    if (problem_.may_overflow()) {
      for (int64_t point = segment.x_begin; point < segment.x_end; ++point) {
        settle(query, point, nearest);
      }
    } else if (4 * products.find_postings(postings_, y_[query], segment) > segment.points()) {
      search_all(segment, query, products, nearest);
    } else {
      search_touched(segment, query, products, nearest);
    }
  }

 private:
  bool skips(int64_t query, int64_t point) const { return problem_.skip_self && point == query; }

  void settle(int64_t query, int64_t point, Nearest& nearest) const {
    if (!skips(query, point)) nearest.offer({squared_distance(x_[point], y_[query]), point});
  }

  // The distance, moved by `error` times its bound. `Real` is a double or Doubles.
  template <class Real>
  Real estimate(int64_t query, Real norm, Real dot, double error) const {
    if (problem_.cosine) return cosine_distance(dot, norm, y_norms_[query]);
    return (norm + y_norms_[query]) * (1 + error) - 2 * dot;
  }

  // Turns from upper bounds to exact distances. Gives the largest lower bound that still matters.
  double start_settling(int64_t query, Nearest& nearest) const {
    constexpr double kUnderflow = 0x1p-1000;
    const double cutoff = nearest.trim().back().distance + kUnderflow;
    nearest.reset(problem_.count(query));
    return cutoff;
  }

  // For a query with common words, a vector sweep over all points beats a list of them.
  void search_all(Segment segment, int64_t query, Products& products, Nearest& nearest) const {
    const int64_t size = segment.points();
    double* const dots = products.dots.data();
    products.for_each([&](int64_t place, double product) { dots[place] += product; });
    const auto sweep = [&](double error, auto visit) {
      for (int64_t place = 0; place < size; place += kDoubles) {
        const Doubles norms = load<Doubles>(&x_norms_[segment.x_begin + place]);
        visit(estimate(query, norms, load<Doubles>(dots + place), error), segment.x_begin + place);
      }
    };
    // NaN is never near.
    store(dots + size, splat<Doubles>(std::nan("")));
    if (problem_.skip_self) dots[query - segment.x_begin] = std::nan("");
    sweep(error_, [&](Doubles distances, int64_t point) {
      nearest.add_later(distances, simd::iota<Longs>() + point);
    });
    if (error_ > 0) {
      const Doubles cutoff = splat<Doubles>(start_settling(query, nearest));
      sweep(-error_, [&](Doubles distances, int64_t point) {
        for (unsigned bits = at_most(distances, cutoff); bits != 0; bits &= bits - 1) {
          settle(query, point + std::countr_zero(bits), nearest);
        }
      });
    }
    std::fill_n(dots, size + kDoubles, 0);
  }

  void search_touched(Segment segment, int64_t query, Products& products, Nearest& nearest) const {
    const int64_t first = segment.x_begin;
    double* const dots = products.dots.data();
    uint8_t* const is_touched = products.is_touched.data();
    int32_t* end = products.touched.data();
    products.for_each([&](int64_t place, double product) {
      dots[place] += product;
      *end = static_cast<int32_t>(first + place);
      end += !std::exchange(is_touched[place], 1);
    });
    const std::span<const int32_t> touched(products.touched.data(), end);
    const auto bound = [&](int64_t point, double error) {
      return estimate(query, x_norms_[point], dots[point - first], error);
    };
    // Visits the points that share no feature, nearest first, until `visit` declines one.
    const auto for_untouched = [&](auto visit) {
      for (int64_t place = first; place < segment.x_end; ++place) {
        const int64_t point = by_norm_[place];
        if (!is_touched[point - first] && !skips(query, point) && !visit(point)) return;
      }
    };
    int64_t wanted = problem_.count(query);
    for_untouched([&](int64_t point) {
      nearest.offer({bound(point, error_), point});
      return --wanted > 0;
    });
    for (const int64_t point : touched) {
      if (!skips(query, point)) nearest.offer({bound(point, error_), point});
    }
    if (error_ > 0) {
      const double cutoff = start_settling(query, nearest);
      const auto settle_if_near = [&](int64_t point) {
        const bool is_near = bound(point, -error_) <= cutoff;
        if (is_near) settle(query, point, nearest);
        return is_near;
      };
      for_untouched(settle_if_near);
      for (const int64_t point : touched) settle_if_near(point);
    }
    for (const int64_t point : touched) dots[point - first] = is_touched[point - first] = 0;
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
