// int16 estimates of a sparse query's cosine with all points. A word is a feature, and its postings
// are the points where it is non-zero. A common word's postings are stored as a dense column, so
// that a whole SIMD vector of points is added at once.
#pragma once

#include "cpu/searches/knn/sparse_rows.h"
#include "cpu/searches/knn/types.h"

namespace hopgt::knn {

// A word of a query, with its postings in the query's graph.
struct Word {
  SparseRows::Entry entry;
  std::span<const SparseRows::Entry> postings;
};

class RoundedPostings {
 public:
  using Shorts = simd::Vec<int16_t>;
  static constexpr int kShorts = simd::kLanes<int16_t>, kAtOnce = 4, kPadding = kAtOnce * kShorts;
  // The cosine 1. With kMostWords, rounding cannot take a sum past the range of int16.
  static constexpr double kOne = 24576;
  static constexpr size_t kMostWords = 8000;

  // How far a sum can be off: half a unit for each product, and as much for each side's weights.
  static double error(size_t words) { return 0.5 * words + std::sqrt(words) + 2; }

  RoundedPostings(const SparseRows& postings, std::span<const float> norms)
      : first_(postings.entries.data()), points_(norms.size()), column_at_(postings.size(), -1) {
    for (const auto [point, value] : postings.entries) {
      const int32_t weight = value == 0 ? 0 : std::lrint(value / norms[point] * INT16_MAX);
      rounded_.push_back({static_cast<int32_t>(point), weight});
    }
    for (int64_t word = 0; word < postings.size(); ++word) {
      if (std::ssize(postings[word]) * 32 < points_) continue;
      column_at_[word] = columns_.size();
      columns_.resize(columns_.size() + points_ + kPadding);
      for (const auto [point, weight] : rounded(postings[word]))
        columns_[column_at_[word] + point] = weight;
    }
  }

  // Calls visit(first point, sums) for vectors that cover the graph, and may overhang it. `sums` is
  // padded scratch space, and zero before and after.
  void sweep(std::span<const Word> words, double norm, Segment segment, int16_t* sums,
             auto visit) const {
    std::vector<std::pair<const int16_t*, int16_t>> common;
    for (const auto& [entry, postings] : words) {
      const int32_t factor = std::lrint(entry.value / norm * kOne);
      if (const int64_t at = column_at_[entry.index]; at >= 0) {
        common.emplace_back(&columns_[at + segment.x_begin], factor);
        continue;
      }
#pragma GCC unroll 4
      for (const auto [point, weight] : rounded(postings)) {
        sums[point - segment.x_begin] += (weight * factor + (1 << 14)) >> 15;
      }
    }
    for (int64_t first = 0; first < segment.points(); first += kPadding) {
      Shorts totals[kAtOnce];
      for (int v = 0; v < kAtOnce; ++v) {
        totals[v] = load<Shorts>(sums + first + v * kShorts);
        store(sums + first + v * kShorts, Shorts{});
      }
      for (const auto& [column, factor] : common) {
        for (int v = 0; v < kAtOnce; ++v) {
          totals[v] += simd::multiply_fractions(load<Shorts>(column + first + v * kShorts),
                                                splat<Shorts>(factor));
        }
      }
      HOPGT_UNROLL
      for (int v = 0; v < kAtOnce; ++v) visit(segment.x_begin + first + v * kShorts, totals[v]);
    }
  }

 private:
  struct Posting {
    int32_t point, weight;
  };

  std::span<const Posting> rounded(std::span<const SparseRows::Entry> postings) const {
    return std::span(rounded_).subspan(postings.data() - first_, postings.size());
  }

  const SparseRows::Entry* first_;
  int64_t points_;
  std::vector<Posting> rounded_;
  std::vector<int64_t> column_at_;
  std::vector<int16_t> columns_;
};

}  // namespace hopgt::knn
