// The arithmetic of a block's full rows, as dense matrix products that stay in registers.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/sets/traversal/thin_rows.h"

namespace hopgt::blocks {

using Vector = simd::Vec<float>;
constexpr int kColumns = Block::kColumns, kLanes = simd::kLanes<float>;
constexpr int kRows = 32;                       // Full rows at a time, so that all fits in L1.
constexpr int kVectors = simd::kRegisters / 8;  // In a row of accumulators.

// Up to kRows full rows. Like `ThinRows`, it says where each has its values in a buffer of pairs.
struct FullRows {
  int size() const { return static_cast<int>(rows.size()); }
  static int start(int row) { return row * kColumns; }

  std::span<const BlockRow> rows;
};

void for_each_batch(const Block& block, auto visit) {
  for (size_t first = 0; first < block.full.size(); first += kRows)
    visit(FullRows{block.full.subspan(first, std::min<size_t>(kRows, block.full.size() - first))});
}

// The channels that fill whole vectors. For the rest, the lanes are always the block's columns.
inline int64_t whole_vectors(int64_t width) { return width & -kLanes; }

// A zeroed, contiguous matrix that starts on a cache line.
class Matrix : public Rows<float> {
 public:
  Matrix(int64_t rows, int64_t columns) : Rows(nullptr, columns), values_(rows * columns) {
    first = values_.data();
  }
  void clear(int64_t first_row, int64_t end_row) {
    std::fill((*this)[first_row], (*this)[end_row], 0.0f);
  }

 private:
  Buffer<float> values_;
};

// Fetches one head of the next block's rows of two tensors, a little at a time between products.
class Lookahead {
 public:
  void start(const Block& block, int64_t head, const View& first, const View& second) {
    head_ = head, row_ = block.next_column, end_ = std::min(row_ + kColumns, first.shape[0]);
    tensors_[0] = &first, tensors_[1] = &second;
  }

  HOPGT_INLINE void fetch_row() {
    if (row_ >= end_) return;
    for (const View* tensor : tensors_) {
      const float* row = tensor->at<float>(row_, head_);
      for (int64_t i = 0; i < tensor->shape[2]; i += 16) __builtin_prefetch(row + i, 0, 2);
    }
    ++row_;
  }

 private:
  const View* tensors_[2] = {};
  int64_t head_ = 0, row_ = 0, end_ = 0;
};

// A product whose lanes are the block's columns, stored to out [rows, kColumns].
template <class Term>
HOPGT_INLINE void product_by_column(int rows, const Matrix& left, const Matrix& transposed,
                                    Term term, float* out, Lookahead& ahead) {
  using C = Chunk<Vector, kVectors>;
  const Rows<float> a = left, to(out, kColumns);
  for (int column = 0; column < kColumns; column += C::kWidth) {
    product(
        rows, a.stride, [a](int row, int64_t t) { return a[row][t]; }, {transposed.first, kColumns},
        column, C{}, term,
        [to, &ahead](int row, int64_t column, const C& sum) {
          sum.store(to[row] + column);
          ahead.fetch_row();
        });
  }
}

// A matrix product whose lanes are channels, added to out(row). It covers `whole_vectors`.
template <class Left, class Out>
HOPGT_INLINE void add_product(int rows, int64_t depth, Left left, Rows<float> right, int64_t width,
                              Out out) {
  for_each_whole_chunk<float, kVectors>(width, [&]<class V, int N>(int64_t channel) HOPGT_APART {
    product(
        rows, depth, left, right, channel, Chunk<V, N>{},
        [](int64_t, float a, V b) { return a * b; },
        [&](int row, int64_t channel, const Chunk<V, N>& sum) { sum.add_to(out(row) + channel); });
  });
}

// For each row and the channels past `whole_vectors`, up to four at a time:
// finish(row, first channel, Σ_column term(row, channel, column)).
HOPGT_INLINE void sum_over_columns(int rows, int64_t width, auto term, auto finish) {
  const auto sum = [=]<class V, int>(int64_t channel) HOPGT_APART {
    constexpr int kSize = simd::kSize<V>;
    for (int row = 0; row < rows; ++row) {
      Vector sums[kGroup] = {-Vector{}, -Vector{}, -Vector{}, -Vector{}};
      HOPGT_UNROLL
      for (int column = 0; column < kColumns; column += kLanes) {
        for (int i = 0; i < kSize; ++i) sums[i] += term(row, channel + i, column);
      }
      V total = {};
      if constexpr (kSize == kGroup) {
        total = sum_each(sums);
      } else {
        for (int i = 0; i < kSize; ++i) total[i] = simd::reduce_sum(sums[i]);
      }
      finish(row, channel, total);
    }
  };
  for_each_chunk<float, 1, kGroup>(width, sum, whole_vectors(width));
}

// Whether each column of the vector that starts at `column` is a member.
HOPGT_INLINE auto is_member(const BlockRow& row, int column) {
  using Bits = simd::Vec<int32_t>;
  return ((simd::splat<Bits>(1) << simd::iota<Bits>()) &
          static_cast<int32_t>(row.members >> column)) != 0;
}

// A zero weight does not hide inf or NaN, so blocks with those are left to tiles.
inline bool is_finite(const View& tensor, const Block& block) {
  float zero = 0;  // x - x is NaN for inf and NaN.
  for_each_chunk<float, 4>(tensor.shape[1] * tensor.shape[2], [&]<class V, int N>(int64_t channel) {
    const Rows<float> rows(tensor, 0, channel);
    Chunk<V, N> sums = {};
    for (int column = 0; column < kColumns; ++column) {
      const auto x = Chunk<V, N>::load(rows[block.first_column + column]);
      for (int i = 0; i < N; ++i) sums[i] += x[i] - x[i];
    }
    for (int i = 0; i < N; ++i) zero += simd::reduce_sum(sums[i]);
  });
  return zero == 0;
}

}  // namespace hopgt::blocks
