// The route for sparse features, such as bags of words. An inverted index gives a query's dot
// products with the points that share a feature with it. Among the other points, those with the
// smallest norms are the nearest.
#include <numeric>
#include <optional>

#include "cpu/parallel.h"
#include "cpu/searches/knn/rounded_postings.h"
#include "cpu/searches/knn/routes.h"
#include "cpu/searches/knn/sparse_rows.h"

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

// A thread's space for one query. The numbers for each point are zero between queries.
struct alignas(64) Products {
  // Looks up the query's words, and counts the products to come.
  int64_t find_postings(const SparseRows& postings, std::span<const Entry> query, Segment segment) {
    if (std::ssize(is_touched) < segment.points()) {
      dots.resize(segment.points());
      sums.resize(segment.points() + RoundedPostings::kPadding);
      is_touched.resize(segment.points());
      touched.resize(segment.points() + 1);
    }
    words.clear();
    int64_t count = 0;
    for (const Entry word : query) {
      const std::span<const Entry> all = postings[word.index];
      const auto from = [&](int64_t point) {
        if (all.empty() || point <= all.front().index) return all.begin();
        if (point > all.back().index) return all.end();
        return std::ranges::lower_bound(all, point, {}, &Entry::index);
      };
      words.push_back({word, {from(segment.x_begin), from(segment.x_end)}});
      count += words.back().postings.size();
    }
    return count;
  }

  std::vector<Word> words;
  std::vector<double> dots;
  std::vector<int16_t> sums;
  std::vector<uint8_t> is_touched;
  std::vector<int32_t> touched;
  std::vector<Neighbor> candidates;
};

// Whether float32 can square the norm, and whether a norm of zero is not just an underflow.
bool can_round(std::span<const Entry> row, double squared_norm) {
  if (squared_norm == 0)
    return std::ranges::all_of(row, [](Entry entry) { return entry.value == 0; });
  return squared_norm > 0x1p-80 && squared_norm < 0x1p80;
}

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
    bool in_range = true;
    for (int64_t point = 0; point < x.size(); ++point)
      in_range &= can_round(x[point], x_norms_[point]);
    if (in_range) {
      for (const double squared : x_norms_) lengths_.push_back(std::sqrt(squared));
      rounded_.emplace(postings_, lengths_);
      lengths_.resize(x.size() + RoundedPostings::kPadding);
    }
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
    if (finest > 0x1p-500 && largest <= 0x1p50 * finest * finest) {
      step_ = finest * finest;
    } else {  // The estimate and the exact sum each round `width` times, by a share of the norms.
      error_ = 0x1p-50 * (problem.width + 4);
    }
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
      return;
    }
    const int64_t work = products.find_postings(postings_, y_[query], segment);
    const double squared = problem_.cosine ? y_norms_[query] * y_norms_[query] : y_norms_[query];
    // A sweep's own cost is that of a product for every 32 points, and of measuring its best.
    if (work > segment.points() / 32 + 32 * problem_.count(query) && rounded_ && squared > 0 &&
        can_round(y_[query], squared) && y_[query].size() <= RoundedPostings::kMostWords) {
      sweep(segment, query, std::sqrt(squared), products, nearest);
    } else {
      search_touched(segment, query, products, nearest);
    }
  }

 private:
  bool skips(int64_t query, int64_t point) const { return problem_.skip_self && point == query; }

  void settle(int64_t query, int64_t point, Nearest& nearest) const {
    if (skips(query, point)) return;
    const double distance = problem_.cosine
                                ? estimate(query, x_norms_[point], dot(x_[point], y_[query]), 0)
                                : squared_distance(x_[point], y_[query]);
    nearest.offer({distance, point});
  }

  // The distance, moved by `error` times its bound.
  double estimate(int64_t query, double norm, double dot, double error) const {
    if (problem_.cosine) return cosine_distance(dot, norm, y_norms_[query]);
    return (norm + y_norms_[query]) * (1 + error) - 2 * dot;
  }

  // For a query with common words: bounds for all points, and exact distances for those left.
  void sweep(Segment segment, int64_t query, double norm, Products& products,
             Nearest& nearest) const {
    constexpr double kOne = RoundedPostings::kOne;
    const double error = RoundedPostings::error(products.words.size());
    const bool cosine = problem_.cosine;
    // The distance for a sum that is `side` times the error too low. It covers float32's rounding.
    const auto bound = [&]<class Real, class Scalar>(Real length, Real sum,
                                                     Scalar side) HOPGT_INLINED {
      const Real similarity =
          (sum + static_cast<Scalar>(side * error)) * static_cast<Scalar>(1 / kOne);
      if (cosine) return 1 - similarity;
      const Real squares = length * length + static_cast<Scalar>(norm * norm);
      return squares * static_cast<Scalar>(1 - side * 0x1p-19) -
             length * similarity * static_cast<Scalar>(2 * norm);
    };
    products.candidates.clear();
    Floats limit = splat<Floats>(kLargest);
    auto least_sum = splat<RoundedPostings::Shorts>(INT16_MIN);
    const auto offer = [&](int64_t point, double sum) {
      if (point >= segment.x_end || skips(query, point)) return;
      double lower = bound(double{lengths_[point]}, sum, 1.0),
             upper = bound(double{lengths_[point]}, sum, -1.0);
      // Word counts give thousands of ties. All distances are then multiples of `step_`, so
      // rounding to those makes the bounds meet, and the index decides.
      if (step_ > 0)
        lower = std::ceil(lower / step_) * step_, upper = std::floor(upper / step_) * step_;
      if (nearest.bound() < Neighbor{lower, point}) return;
      products.candidates.push_back({lower, point});
      nearest.offer({upper, point});
      const double last = std::min<double>(nearest.bound().distance, kLargest);
      limit = splat<Floats>(last);
      if (cosine)
        least_sum = splat<RoundedPostings::Shorts>(
            std::max<double>((1 - last) * kOne - error - 1, INT16_MIN));
    };
    const auto offer_near = [&](int64_t first, auto sums) HOPGT_INLINED {
      const Floats values = __builtin_convertvector(__builtin_convertvector(sums, Ints), Floats);
      const Floats lower = bound(load<Floats>(&lengths_[first]), values, 1.f);
      for (unsigned bits = at_most(lower, limit); bits; bits &= bits - 1) {
        offer(first + std::countr_zero(bits), values[std::countr_zero(bits)]);
      }
    };
    rounded_->sweep(products.words, norm, segment, products.sums.data(),
                    [&](int64_t first, auto sums) HOPGT_INLINED {
                      if (!simd::any(sums >= least_sum)) return;
                      offer_near(first, simd::half<0>(sums));
                      offer_near(first + kFloats, simd::half<1>(sums));
                    });
    const Neighbor last = nearest.trim().back();
    std::erase_if(products.candidates, [&](Neighbor candidate) { return last < candidate; });
    for (const Neighbor& candidate : products.candidates)
      __builtin_prefetch(x_[candidate.index].data());
    nearest.reset(problem_.count(query));
    for (const Neighbor& candidate : products.candidates) settle(query, candidate.index, nearest);
  }

  void search_touched(Segment segment, int64_t query, Products& products, Nearest& nearest) const {
    const int64_t first = segment.x_begin;
    double* const dots = products.dots.data();
    uint8_t* const is_touched = products.is_touched.data();
    int32_t* end = products.touched.data();
    for (const auto [word, postings] : products.words) {  // In feature order.
      for (const auto [point, value] : postings) {
        dots[point - first] += unfused_product(value, word.value);
        *end = static_cast<int32_t>(point);
        end += !std::exchange(is_touched[point - first], 1);
      }
    }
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
      // Those were upper bounds. The term allows for underflow.
      const double cutoff = nearest.trim().back().distance + 0x1p-1000;
      nearest.reset(problem_.count(query));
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
  std::vector<float> lengths_;             // The norms, rounded and padded.
  std::optional<RoundedPostings> rounded_;
  double error_ = 0, step_ = 0;  // If there is a step, every squared distance is a multiple of it.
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
