// The arithmetic of a tile takes a group of four pairs at a time, through all heads. The lanes of a
// vector are the channels of one pair, and what a group has per head is a vector of four.
#pragma once

#include <array>

#include "cpu/attention/chunks.h"
#include "cpu/attention/tiles.h"

namespace hopgt {

template <class T>
using PerPair = simd::Vec<T, kGroup>;

template <class T>
using GroupRows = std::array<T*, kGroup>;

// Finds the rows of a tensor for a tile's groups. Padding gets the row `spare`.
template <class T, class Index = int32_t>
class Gather {
 public:
  Gather(const View& tensor, const Tile& tile, const Index* indices, T* spare)
      : indices_(indices),
        first_(reinterpret_cast<intptr_t>(tensor.pointer)),
        stride_(tensor.stride[0] * sizeof(T)),
        to_spare_(reinterpret_cast<intptr_t>(spare) - (first_ + kPadding * stride_)),
        scattered_(tile.scattered && tensor.numel() * sizeof(T) > kCachedBytes ? tile.size : 0),
        width_(scattered_ ? tensor.numel() / tensor.shape[0] : 0) {
    for (int first = 0; first < kAhead; first += kGroup) prefetch(first);
  }

  // Those of the group that starts at the pair `first`. It also prefetches a later group's.
  HOPGT_INLINE GroupRows<T> operator()(int first) const {
    prefetch(first + kAhead);
    return rows(first);
  }

 private:
  static constexpr size_t kCachedBytes = 1 << 18;
  static constexpr int kAhead = 4 * kGroup;

  // In integers, because compilers make a choice between pointers a branch, often mispredicted.
  HOPGT_INLINE GroupRows<T> rows(int first) const {
    GroupRows<T> rows;
    for (int j = 0; j < kGroup; ++j) {
      const intptr_t index = indices_[first + j];
      rows[j] = reinterpret_cast<T*>(first_ + index * stride_ + (index >> 63 & to_spare_));
    }
    return rows;
  }

  HOPGT_INLINE void prefetch(int first) const {
    if (first >= scattered_) return;
    const GroupRows<T> group = rows(first);
    for (int64_t i = 0; i < width_; i += 64 / sizeof(T)) {
      for (const T* row : group) __builtin_prefetch(row + i);
    }
  }

  const Index* indices_;
  const intptr_t first_, stride_, to_spare_;
  const int scattered_;  // The number of pairs to prefetch for.
  const int64_t width_;
};

template <class T>
HOPGT_INLINE auto is_padding(const Tile& tile, int first) {
  const auto members = simd::load<PerPair<int32_t>>(tile.member + first);
  return __builtin_convertvector(members == kPadding, simd::Mask<PerPair<T>>);
}

// The sum of each vector's lanes, by a transpose that shares the shuffles.
template <class V>
HOPGT_INLINE auto sum_each(const V (&x)[kGroup]) {
  constexpr int kSize = simd::kSize<V>;
  using simd::reduce_sum, simd::shuffle;
  if constexpr (kSize < 4) {
    return simd::Vec<simd::Scalar<V>, 4>{reduce_sum(x[0]), reduce_sum(x[1]), reduce_sum(x[2]),
                                         reduce_sum(x[3])};
  } else {
    constexpr auto low = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kSize; };
    constexpr auto high = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kSize + 2; };
    constexpr auto front = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kSize; };
    constexpr auto back = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kSize + 2; };
    const V first = shuffle<low>(x[0], x[1]) + shuffle<high>(x[0], x[1]);
    const V second = shuffle<low>(x[2], x[3]) + shuffle<high>(x[2], x[3]);
    return simd::fold<4>(shuffle<front>(first, second) + shuffle<back>(first, second),
                         [](auto a, auto b) { return a + b; });
  }
}

// Calls body(width), with a constant for the usual widths of a head, whose loops then unroll.
template <class T>
void with_width(int64_t width, auto body) {
  const auto as_constant = [&]<int64_t... Widths>(std::integer_sequence<int64_t, Widths...>) {
    return ((width == Widths && (body(std::integral_constant<int64_t, Widths>{}), true)) || ...);
  };
  if constexpr (std::is_same_v<T, float>) {
    if (as_constant(std::integer_sequence<int64_t, 1, 2, 4, 8, 16, 32, 64>{})) return;
  }
  body(width);
}

// Calls add<V>(channel, sums) for vectors that cover a head, and gives each pair's total.
template <class T, int Lanes = simd::kLanes<T>>
HOPGT_INLINE PerPair<T> sum_over(int64_t head, int64_t width, auto add) {
  using V = simd::Vec<T, Lanes>;
  constexpr bool kWidest = Lanes == simd::kLanes<T>;
  PerPair<T> total = -PerPair<T>{};  // Adding to -0 costs nothing.
  if (kWidest ? width >= Lanes : width & Lanes) {
    V sums[kGroup] = {-V{}, -V{}, -V{}, -V{}};
    const int64_t end = width & -Lanes;
    for (int64_t channel = kWidest ? 0 : end - Lanes; channel < end; channel += Lanes)
      add.template operator()<V>(head * width + channel, sums);
    total = sum_each(sums);
    if (end == width) return total;
  }
  if constexpr (Lanes > 1) total += sum_over<T, Lanes / 2>(head, width, add);
  return total;
}

// The same without sums: body<V>(channel).
template <class T>
HOPGT_INLINE void for_each_vector(int64_t head, int64_t width, auto body) {
  sum_over<T>(head, width,
              [&]<class V>(int64_t at, V*) HOPGT_INLINED { body.template operator()<V>(at); });
}

}  // namespace hopgt
