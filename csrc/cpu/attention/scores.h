// What a tile's forward and backward share. A vector's lanes are channels of one pair.
#pragma once

#include <algorithm>

#include "cpu/attention/chunks.h"
#include "cpu/attention/tiles.h"
#include "random.h"

namespace hopgt {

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

// The members of lists are scattered. Asking for all their rows at once overlaps the misses, which
// saves a quarter of the time at 4 heads of 16.
template <class T>
HOPGT_INLINE void prefetch_rows(const Tile& tile, const View& tensor) {
  constexpr int64_t kMaxBytes = 1 << 18;  // Four tensors must fit in L2.
  const int64_t size = tensor.shape[1] * tensor.shape[2];
  if (!tile.from_lists || tile.size * size * int64_t{sizeof(T)} > kMaxBytes) return;
  const Rows<T> rows(tensor, 0, 0);
  for (int pair = 0; pair < tile.size; ++pair) {
    for (int64_t offset = 0; offset < size; offset += 64 / sizeof(T)) {
      __builtin_prefetch(rows[tile.member[pair]] + offset, 0, 2);
    }
  }
}

// Backward calls the same compiled code as forward, and so sees the same bits.
template <class T>
void compute_scores(const Attention& problem, const Tile& tile, int64_t head, T* score);

// Whether each lane of the vector at `first` is a member of the segment.
template <class V>
HOPGT_INLINE auto in_segment(const Segment& segment, int first) {
  using Mask = simd::Mask<V>;
  return simd::iota<Mask>() < static_cast<simd::Scalar<Mask>>(segment.end() - first);
}

// What dropout multiplies each weight by.
template <class T>
void draw_dropout(const Attention& problem, const Tile& tile, int64_t head, T* factor) {
  using V = simd::Vec<T>;
  using Bits = simd::Vec<uint32_t, simd::kLanes<T>>;
  const auto* ids =
      tile.has_edges ? tile.dropout_id : reinterpret_cast<const uint32_t*>(tile.member);
  const int64_t seed = *problem.labels.seed.at<int64_t>();
  const AttentionSettings settings = problem.settings;
  for (const Segment segment : tile.segments()) {
    const uint32_t stream = random_stream(seed, segment.row, head);
    for (int first = segment.begin; first < segment.padded_end(); first += simd::kLanes<T>) {
      const auto kept = random_bits(stream, simd::load<Bits>(ids + first)) >= settings.drop_below;
      simd::store(factor + first,
                  __builtin_convertvector(-kept, V) * static_cast<T>(settings.kept_scale));
    }
  }
}

}  // namespace hopgt
