// The vector operations that only the neighbour search needs.
#pragma once

#include <bit>
#include <limits>
#include <memory>

#include "cpu/simd/select.h"
#include "cpu/simd/transpose.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace hopgt::knn {

using simd::at_most, simd::load, simd::splat, simd::store, simd::store_chosen, simd::transpose;
using Floats = simd::Vec<float>;
using simd::Ints;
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

// The first `count` lanes, and zeros.
HOPGT_INLINE Floats load_first(const float* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)(simd::iota<Ints>() < count));
#else
  Floats values = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
#endif
}

HOPGT_INLINE Doubles load_first(const double* from, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_pd(from, (__m256i)(simd::iota<Longs>() < count));
#else
  return Doubles{from[0], count > 1 ? from[1] : 0};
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
