// The vector operations that only the neighbour search needs.
#pragma once

#include <array>
#include <bit>
#include <limits>
#include <memory>

#include "cpu/simd.h"
#include "cpu/transpose.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace hopgt::knn {

using simd::load, simd::splat, simd::store, simd::transpose;
using Floats = simd::Vec<float>;
using Ints = simd::Vec<int32_t>;
using Doubles = simd::Vec<double>;
using Longs = simd::Vec<int64_t>;
constexpr int kFloats = simd::kLanes<float>, kDoubles = simd::kLanes<double>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

constexpr float kLargest = std::numeric_limits<float>::max();

template <class T>
constexpr T round_up(T value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Uninitialised, so that the threads that fill it also take its page faults.
template <class T>
std::unique_ptr<T[]> allocate(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

template <class V>
HOPGT_INLINE simd::Scalar<V> reduce_min(V value) {
  return simd::fold<1>(value, [](auto a, auto b) { return simd::min(a, b); })[0];
}

HOPGT_INLINE Doubles load_doubles(const double* from) { return load<Doubles>(from); }

HOPGT_INLINE Doubles load_doubles(const float* from) {
#if defined(__AVX512F__)  // GCC converts in two halves.
  return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Doubles{from[0], from[1]};
#endif
}

// Bit i says whether a[i] <= b[i]. `V` is Floats or Doubles.
template <class V>
HOPGT_INLINE unsigned at_most(V a, V b) {
  [[maybe_unused]] constexpr bool kSingle = std::is_same_v<V, Floats>;
#if defined(__AVX512F__)
  return kSingle ? _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_LE_OQ)
                 : _mm512_cmp_pd_mask((__m512d)a, (__m512d)b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return kSingle ? _mm256_movemask_ps((__m256)(a <= b)) : _mm256_movemask_pd((__m256d)(a <= b));
#elif defined(__SSE2__)
  return kSingle ? _mm_movemask_ps((__m128)(a <= b)) : _mm_movemask_pd((__m128d)(a <= b));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < simd::kSize<V>; ++lane) bits |= (a[lane] <= b[lane]) << lane;
  return bits;
#endif
}

// For each set of lanes, the 32-bit words that they hold, a byte each.
template <int Lanes>
inline constexpr auto kChosenWords = [] {
  std::array<uint64_t, 1 << Lanes> table{};
  for (int bits = 0; bits < 1 << Lanes; ++bits) {
    for (int word = 7; word >= 0; --word) {
      if (bits >> (word * Lanes / 8) & 1) table[bits] = table[bits] << 8 | word;
    }
  }
  return table;
}();

// Stores the lanes named by `bits` side by side, and counts them. It may write a whole vector.
template <class V>
HOPGT_INLINE int store_chosen(simd::Scalar<V>* to, V values, unsigned bits) {
#if defined(__AVX512F__)
  // Merging into `values` avoids a false dependency of the zeroing form on AMD.
  const __m512i words = (__m512i)values;
  store(to, simd::kSize<V> == 16 ? (V)_mm512_mask_compress_epi32(words, bits, words)
                                 : (V)_mm512_mask_compress_epi64(words, bits, words));
  return std::popcount(bits);
#elif defined(__AVX2__)
  const __m128i words = _mm_cvtsi64_si128(kChosenWords<simd::kSize<V> >[bits]);
  store(to, (V)_mm256_permutevar8x32_epi32((__m256i)values, _mm256_cvtepu8_epi32(words)));
  return std::popcount(bits);
#else
  int count = 0;
  for (int lane = 0; lane < simd::kSize<V>; ++lane) {
    to[count] = values[lane];
    count += bits >> lane & 1;
  }
  return count;
#endif
}

// Each lane holds two int16, and gets their dot product.
HOPGT_INLINE Ints dot_pairs(Ints a, Ints b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

}  // namespace hopgt::knn
