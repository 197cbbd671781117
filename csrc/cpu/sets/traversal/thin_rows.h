// The arithmetic of a block's thin rows, which visit only their members. A SIMD vector holds the
// channels of one pair, and the row's own values stay in registers.
#pragma once

#include <bit>

#include "cpu/sets/traversal/groups.h"

namespace hopgt::blocks {

// Rows, and where each has its values in a buffer of pairs: in order, and padded to whole vectors.
class ThinRows {
 public:
  static constexpr int kVectors = 4;  // In a chunk.

  void assign(std::span<const BlockRow> all) {
    rows = all;
    for (size_t row = 0; row < rows.size(); ++row) {
      constexpr int kLanes = simd::kLanes<float>;
      starts_[row + 1] = starts_[row] + ceil_div(std::popcount(rows[row].members), kLanes) * kLanes;
    }
  }

  int size() const { return static_cast<int>(rows.size()); }
  int start(int row) const { return starts_[row]; }

  // visit(place in the buffer, column)
  HOPGT_INLINE void for_each_member(int row, auto visit) const {
    int64_t at = starts_[row];
    for (uint64_t bits = rows[row].members; bits; bits &= bits - 1)
      visit(at++, int64_t{std::countr_zero(bits)});
  }

  // visit(first place, columns). The last member repeats to fill its group.
  HOPGT_INLINE void for_each_group(int row, auto visit) const {
    uint64_t bits = rows[row].members;
    const uint64_t last = std::bit_floor(bits);
    for (int64_t at = starts_[row]; bits; at += kGroup) {
      std::array<int64_t, kGroup> columns;
      for (int j = 0; j < kGroup; ++j, bits &= bits - 1) columns[j] = std::countr_zero(bits | last);
      visit(at, columns);
    }
  }

  // Adds to out[pair] the lanes of a sum that starts as `first`, after add(sum, i, x) for each
  // vector x of the member's chunk.
  template <class C>
  HOPGT_INLINE void add_dots(int row, Rows<float> members, auto first, auto add, float* out) const {
    for_each_group(row, [&](int64_t at, auto columns) HOPGT_INLINED {
      decltype(first) sums[kGroup];
      for (int j = 0; j < kGroup; ++j) {
        sums[j] = first;
        for (int i = 0; i < C::kWidth / C::kStep; ++i)
          add(sums[j], i, C::load(members[columns[j]], i));
      }
      simd::add_to(out + at, sum_each(sums));
    });
  }

  // out(row) += Σ weight[pair] members[column]
  void gather(const float* weight, Rows<float> members, int64_t width, auto out) const {
    for_each_chunk<float, kVectors>(width, [&]<class V, int N>(int64_t channel) HOPGT_APART {
      using C = Chunk<V, N>;
      const Rows<float> from = members.from(channel);
      for (int row = 0; row < size(); ++row) {
        C sums[2] = {};
        for_each_group(row, [&](int64_t at, auto columns) HOPGT_INLINED {
          for (int j = 0; j < kGroup; ++j) {
            for (int i = 0; i < N; ++i)
              sums[j % 2][i] += weight[at + j] * C::load(from[columns[j]], i);
          }
        });
        for (int i = 0; i < N; ++i) C::add(out(row) + channel, i, sums[0][i] + sums[1][i]);
      }
    });
  }

  // members[column] += weight[pair] by_set[the row's set]
  void scatter(const float* weight, Rows<float> by_set, int64_t width, Rows<float> members) const {
    for_each_chunk<float, kVectors>(width, [&]<class V, int N>(int64_t channel) HOPGT_APART {
      using C = Chunk<V, N>;
      const Rows<float> to = members.from(channel);
      for (int row = 0; row < size(); ++row) {
        const C values = C::load(by_set[rows[row].set] + channel);
        for_each_member(row, [&, weight](int64_t at, int64_t column) HOPGT_INLINED {
          const float factor = weight[at];
          for (int i = 0; i < N; ++i) C::add(to[column], i, factor * values[i]);
        });
      }
    });
  }

  std::span<const BlockRow> rows;

 private:
  int starts_[Block::kMostRows + 1] = {};
};

}  // namespace hopgt::blocks
