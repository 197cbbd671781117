// The float dtypes, as vectors.
#pragma once

#include "cpu/simd/math.h"
#include "view.h"

namespace hopgt::simd {

using Floats = Vec<float>;
using Bits = Vec<uint32_t>;
using HalfBits = Vec<uint16_t, kLanes<float>>;

// A format has the vector that lies in memory, and converts it to and from the one computed with.
template <class V>
struct Plain {
  using Stored = V;
  static V widen(V value) { return value; }
  static V narrow(V value) { return value; }
};

struct BFloat16 {
  using Stored = HalfBits;
  static Floats widen(HalfBits value) {
#if defined(__AVX512F__)  // GCC converts in two halves.
    return (Floats)((Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)value) << 16);
#elif defined(__AVX2__)
    return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)value) << 16);
#else
    return (Floats)(__builtin_convertvector(value, Bits) << 16);
#endif
  }
  static HalfBits narrow(Floats value) {
    const Bits bits = (Bits)value, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? nearest_even : splat<Bits>(0x7FC0), HalfBits);
  }
};

struct Float16 {
  using Stored = HalfBits;
#if defined(__AVX512F__)
  static Floats widen(HalfBits value) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)value); }
  static HalfBits narrow(Floats value) { return (HalfBits)_mm512_maskz_cvtps_ph(0xFFFF, value, 0); }
#elif defined(__AVX2__)
  static Floats widen(HalfBits value) { return _mm256_cvtph_ps((__m128i)value); }
  static HalfBits narrow(Floats value) { return (HalfBits)_mm256_cvtps_ph(value, 0); }
#elif defined(__aarch64__)
  static Floats widen(HalfBits value) { return vcvt_f32_f16((float16x4_t)value); }
  static HalfBits narrow(Floats value) { return (HalfBits)vcvt_f16_f32(value); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  // The floats just above 1/2 are 2^-24 apart, as the subnormal halves are.
  static constexpr uint32_t kOneHalf = 126 << 23;

  static Floats widen(HalfBits value) {
    const Bits bits = __builtin_convertvector(value, Bits), size = bits & 0x7FFF;
    const Bits normal = (size << 13) + kRebias, small = (Bits)((Floats)(size | kOneHalf) - 0.5f);
    const Bits magnitude = size < 0x400 ? small : size < 0x7C00 ? normal : normal + kRebias;
    return (Floats)(magnitude | bits >> 15 << 31);
  }
  static HalfBits narrow(Floats value) {
    const Bits size = (Bits)value & 0x7FFFFFFF;
    const Bits normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
    const Bits small = (Bits)((Floats)size + 0.5f) - kOneHalf;
    const Bits number = (Floats)size < 0x1p-14f ? small : min(normal, splat<Bits>(0x7C00));
    const Bits magnitude = value == value ? number : splat<Bits>(0x7E00);
    return __builtin_convertvector(magnitude | (Bits)value >> 31 << 15, HalfBits);
  }
#endif
};

template <class V, class Body>
HOPGT_INLINE void with_format(DType dtype, Body body) {
  if constexpr (!kIsDouble<V>) {
    if (dtype == DType::kBFloat16) return body(BFloat16{});
    if (dtype == DType::kFloat16) return body(Float16{});
  }
  body(Plain<V>{});
}

}  // namespace hopgt::simd
