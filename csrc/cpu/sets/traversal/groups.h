// The arithmetic of a tile, which takes a group of four pairs at a time through all heads. A SIMD
// vector holds the channels of one pair. A group's scores for one head are a vector of four.
#pragma once

#include <array>

#include "cpu/sets/traversal/tiles.h"
#include "cpu/simd/chunks.h"

namespace hopgt {

template <class T>
using PerPair = simd::Vec<T, kGroup>;

template <class T>
using GroupRows = std::array<T*, kGroup>;

// The address of each pair's row of a tensor. Padding gets a spare row.
template <class T>
class RowTable {
 public:
  // What a loop keeps in registers.
  struct Reader {
    // The rows of the group that starts at the pair `first`. It also prefetches a later group's.
    HOPGT_INLINE GroupRows<T> operator()(int first) const {
      prefetch(first + kAhead);
      return {rows[first], rows[first + 1], rows[first + 2], rows[first + 3]};
    }

    HOPGT_INLINE void prefetch(int first) const {
      if (first >= cold) return;
      for (int64_t i = 0; i < width; i += 64 / sizeof(T)) {
        for (int j = 0; j < kGroup; ++j) __builtin_prefetch(rows[first + j] + i);
      }
    }

    T* const* rows;
    int cold;  // The number of pairs to prefetch for.
    int64_t width;
  };

  template <class Index>
  void find(const View& tensor, const Tile& tile, const Index* indices, T* spare) {
    const auto first = reinterpret_cast<intptr_t>(tensor.pointer);
    const intptr_t stride = tensor.stride[0] * sizeof(T);
    // In integers, because compilers make a choice between pointers a branch, often mispredicted.
    const intptr_t to_spare = reinterpret_cast<intptr_t>(spare) - (first + kPadding * stride);
    for (int i = 0, size = tile.size; i < size; ++i) {
      const intptr_t index = indices[i];
      rows_[i] = reinterpret_cast<T*>(first + index * stride + (index >> 63 & to_spare));
    }
    cold_ = tile.scattered && tensor.numel() * sizeof(T) > kCachedBytes ? tile.size : 0;
    width_ = cold_ ? tensor.numel() / tensor.shape[0] : 0;
  }

  HOPGT_INLINE Reader read() const {
    const Reader reader{rows_, cold_, width_};
    for (int first = 0; first < kAhead; first += kGroup) reader.prefetch(first);
    return reader;
  }

 private:
  static constexpr size_t kCachedBytes = 1 << 18;
  static constexpr int kAhead = 4 * kGroup;

  T* rows_[Tile::kCapacity];
  int cold_ = 0;
  int64_t width_ = 0;
};

template <class T>
HOPGT_INLINE void prefetch_row(const T* row, int64_t width) {
  for (int64_t i = 0; i < width; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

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
