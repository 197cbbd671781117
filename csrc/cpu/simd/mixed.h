// Operations whose results are wider than their operands.
#pragma once

#include "cpu/simd/vector.h"

namespace hopgt::simd {

HOPGT_INLINE Vec<double> load_as_doubles(const float* from) {
#if defined(__AVX512F__)  // GCC converts in two halves.
  return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#elif defined(__aarch64__)
  return vcvt_f64_f32(vld1_f32(from));
#else
  return Vec<double>{from[0], from[1]};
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
#elif defined(__aarch64__)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// a * b / 2^15, rounded to the nearest. If both are -2^15, x86 wraps around and Arm saturates.
HOPGT_INLINE Vec<int16_t> multiply_fractions(Vec<int16_t> a, Vec<int16_t> b) {
#if defined(__AVX512F__)
  return (Vec<int16_t>)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Vec<int16_t>)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
  return vqrdmulhq_s16(a, b);
#else
  using Wide = Vec<int32_t, kLanes<int16_t> >;
  const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector((product + (1 << 14)) >> 15, Vec<int16_t>);
#endif
}

}  // namespace hopgt::simd
