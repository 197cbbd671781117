// Rows of channels in registers. A head is handled a chunk of channels at a time, so any width runs
// without padding or masks.
#pragma once

#include <vector>

#include "cpu/simd/partial.h"
#include "view.h"

// For a lambda whose loops need all the registers.
#define HOPGT_APART __attribute__((noinline))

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
  HOPGT_INLINE void store(T* to) const {
    for (int i = 0; i < N; ++i) simd::store(to + i * kStep, vectors[i]);
  }
  // These two reach only `count` values, of which at least one is in the last vector.
  static HOPGT_INLINE Chunk load_first(const T* from, int64_t count) {
    Chunk chunk;
    for (int i = 0; i < N - 1; ++i) chunk[i] = load(from, i);
    from += kWidth - kStep, count -= kWidth - kStep;
    chunk[N - 1] = count == kStep ? load(from, 0) : simd::load_first<V>(from, count);
    return chunk;
  }
  HOPGT_INLINE void store_first(T* to, int64_t count) const {
    for (int i = 0; i < N - 1; ++i) simd::store(to + i * kStep, vectors[i]);
    to += kWidth - kStep, count -= kWidth - kStep;
    count == kStep ? simd::store(to, vectors[N - 1]) : simd::store_first(to, count, vectors[N - 1]);
  }
  HOPGT_INLINE void add_to(T* to) const {
    for (int i = 0; i < N; ++i) add(to, i, vectors[i]);
  }
  // A vector whose lanes add up to the dot product.
  HOPGT_INLINE V dot(const Chunk& other) const {
    V sum = vectors[0] * other[0];
    for (int i = 1; i < N; ++i) sum += vectors[i] * other[i];
    return sum;
  }
  HOPGT_INLINE V& operator[](int i) { return vectors[i]; }
  HOPGT_INLINE V operator[](int i) const { return vectors[i]; }

  V vectors[N];
};

// Calls body<V, N>(first channel) for chunks of up to N vectors, while a whole vector is left.
template <class T, int N, int Lanes = simd::kLanes<T>, class Body>
HOPGT_INLINE int64_t for_each_whole_chunk(int64_t width, Body body, int64_t channel = 0) {
  for (; width - channel >= N * Lanes; channel += N * Lanes) {
    body.template operator()<simd::Vec<T, Lanes>, N>(channel);
  }
  if constexpr (N > 1) return for_each_whole_chunk<T, N - 1, Lanes>(width, body, channel);
  return channel;
}

// The same, and then with ever narrower vectors, so that all `width` channels are covered.
template <class T, int N, int Lanes = simd::kLanes<T>, class Body>
HOPGT_INLINE void for_each_chunk(int64_t width, Body body, int64_t channel = 0) {
  channel = for_each_whole_chunk<T, N, Lanes>(width, body, channel);
  if constexpr (Lanes > 1) for_each_chunk<T, 1, Lanes / 2>(width, body, channel);
}

// Each row of a [rows, H, width] tensor, from some head and channel on.
template <class T>
struct Rows {
  Rows(T* first, int64_t stride) : first(first), stride(stride) {}
  explicit Rows(const View& view, int64_t head = 0, int64_t channel = 0) : Rows(nullptr, 0) {
    if (!view) return;
    first = view.at<T>() + head * view.shape[view.rank - 1] + channel;
    stride = view.rank == 4 ? view.shape[2] * view.shape[3] : view.stride[0];
  }
  explicit operator bool() const { return first; }
  HOPGT_INLINE T* operator[](int64_t row) const { return first + row * stride; }
  HOPGT_INLINE Rows from(int64_t channel) const { return {first + channel, stride}; }

  T* first;
  int64_t stride;
};

// For each row r of one chunk: finish(r, channel, Σ_t term(t, left(r, t), right[t])).
// It also calls `left` for up to seven rows past the last.
template <class Left, class C, class Term, class Finish>
HOPGT_INLINE void product(int rows, int64_t depth, Left left, Rows<typename C::T> right,
                          int64_t channel, C, Term term, Finish finish) {
  constexpr int N = C::kWidth / C::kStep, R = N == 1 ? 8 : 4;
  for (int first = 0; first < rows; first += R) {
    C sums[R] = {};
    for (int64_t t = 0; t < depth; ++t) {
      const C b = C::load(right[t] + channel);
      HOPGT_UNROLL
      for (int r = 0; r < R; ++r) {
        const typename C::T a = left(first + r, t);
        HOPGT_UNROLL
        for (int i = 0; i < N; ++i) sums[r][i] += term(t, a, b[i]);
      }
    }
    HOPGT_UNROLL
    for (int r = 0; r < R; ++r) {
      if (first + r < rows) finish(first + r, channel, sums[r]);
    }
  }
}

// Zeroed memory that starts on a cache line, and has room for a vector that overhangs its end.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0) { grow(size); }

  void grow(int64_t size) {
    const size_t lines = size * sizeof(T) / sizeof(Line) + 2;
    if (lines > lines_.size()) lines_.resize(lines);
  }
  T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };
  std::vector<Line> lines_;
};

// Reads a sum, and leaves zero for the next.
template <class V>
HOPGT_INLINE V take(simd::Scalar<V>* sum) {
  const V value = simd::load<V>(sum);
  simd::store(sum, V{});
  return value;
}

}  // namespace hopgt
