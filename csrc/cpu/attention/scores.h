// What forward and backward share. A vector's lanes are channels; a tile is handled a head and a
// register-sized chunk of channels at a time, so any width runs without padding or masks.
#pragma once

#include <algorithm>

#include "cpu/attention/tiles.h"
#include "cpu/simd.h"
#include "random.h"

namespace hopgt {

// `N` consecutive vectors of type `V`, held in registers.
template <class V, int N>
struct Chunk {
  using T = simd::Scalar<V>;
  static constexpr int kStep = simd::kSize<V>, kWidth = N * kStep;

  static HOPGT_INLINE V load(const T* from, int i) { return simd::load<V>(from + i * kStep); }
  static HOPGT_INLINE void add(T* to, int i, V value) { simd::add_to(to + i * kStep, value); }

  static HOPGT_INLINE Chunk load(const T* from) {
    Chunk chunk;
    for (int i = 0; i < N; ++i) chunk[i] = load(from, i);
    return chunk;
  }
  HOPGT_INLINE void add_to(T* to) const {
    for (int i = 0; i < N; ++i) add(to, i, vectors[i]);
  }
  HOPGT_INLINE V& operator[](int i) { return vectors[i]; }
  HOPGT_INLINE V operator[](int i) const { return vectors[i]; }

  V vectors[N];
};

// Covers `width` channels with chunks of falling powers of two: body<V, N>(first channel).
template <class T, int N, int Lanes = simd::kLanes<T>, class Body>
HOPGT_INLINE void for_each_chunk(int64_t width, Body body, int64_t channel = 0) {
  for (; width - channel >= N * Lanes; channel += N * Lanes) {
    body.template operator()<simd::Vec<T, Lanes>, N>(channel);
  }
  if constexpr (N > 1) {
    for_each_chunk<T, N / 2, Lanes>(width, body, channel);
  } else if constexpr (Lanes > 1) {
    for_each_chunk<T, 1, Lanes / 2>(width, body, channel);
  }
}

// One head's channels, from some channel on, of each row of a [rows, H, width] tensor.
template <class T>
struct Rows {
  Rows(T* first, int64_t stride) : first(first), stride(stride) {}
  Rows(const View& view, int64_t head, int64_t channel) : Rows(nullptr, 0) {
    if (!view) return;
    first = view.at<T>() + head * view.stride[view.rank - 2] + channel;
    stride = view.rank == 4 ? view.shape[2] * view.shape[3] : view.stride[0];
  }
  explicit operator bool() const { return first; }
  HOPGT_INLINE T* operator[](int64_t row) const { return first + row * stride; }

  T* first;
  int64_t stride;
};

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

// q plus the segment's type embedding.
template <class C, class T>
HOPGT_INLINE C load_query(const Rows<T>& q, const Rows<T>& type_emb, const Segment& segment) {
  C query = C::load(q[segment.row]);
  if (type_emb) {
    for (int i = 0; i < C::kWidth / C::kStep; ++i)
      query[i] += C::load(type_emb[segment.type_pair], i);
  }
  return query;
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
