// Vector functions of the scan and the convolution. Those of doubles go through libm.
#pragma once

#include "cpu/simd/vector.h"

namespace hopgt::simd {

template <class V>
constexpr bool kIsDouble = std::is_same_v<Scalar<V>, double>;

// Within 2 ulp, and exactly 1 at 0. NaN stays NaN.
template <class V>
HOPGT_INLINE V exp2(V x) {
  if constexpr (kIsDouble<V>) {
    for (int lane = 0; lane < kSize<V>; ++lane) x[lane] = std::exp2(x[lane]);
    return x;
  } else {
    const auto near_zero = [](V f) {  // A minimax fit on [-1/2, 1/2].
      const V high = (f * 1.32647272e-3f + 9.67151281e-3f) * f + 5.55073374e-2f;
      return ((high * f + 0.240222421f) * f + 0.693146978f) * f + 1.0f;
    };
#ifdef __AVX512F__
    const V fraction = _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xFFFF, near_zero(fraction), x - fraction);
#else
    constexpr float kRound = 12582912.0f + 127;  // Adding it leaves a biased exponent.
    const V clamped = min(splat<V>(128), max(splat<V>(-127), x)), rounded = clamped + kRound;
    return near_zero(clamped - (rounded - kRound)) * (V)((Vec<uint32_t, kSize<V> >)rounded << 23);
#endif
  }
}

template <class V>
constexpr Scalar<V> kLog2E = 1.4426950408889634;

template <class V>
HOPGT_INLINE V sigmoid(V x) {
  return 1 / (1 + exp2(x * -kLog2E<V>));
}

// The slope of x * sigmoid(x).
template <class V>
HOPGT_INLINE V silu_slope(V x, V sigmoid_x) {
  return sigmoid_x * (1 + x * (1 - sigmoid_x));
}

template <class V>
HOPGT_INLINE V exp_of_minus_abs(V x) {
  return exp2(min(x, -x) * kLog2E<V>);
}

// log(1 + e^x), and x itself above 20, as in PyTorch. `e` is exp_of_minus_abs(x): in a loop of its
// own, the chains of dependent operations are short enough to overlap.
template <class V>
HOPGT_INLINE V softplus(V x, [[maybe_unused]] V e, V& slope) {
  if constexpr (kIsDouble<V>) {
    slope = x > 20 ? splat<V>(1) : sigmoid(x);
    for (int lane = 0; lane < kSize<V>; ++lane) {
      if (x[lane] <= 20) x[lane] = std::log1p(std::exp(x[lane]));
    }
    return x;
  } else {
    slope = (x < 0 ? e : splat<V>(1)) / (1 + e);
    const V s = e / (2 + e), q = s * s;  // log(1 + e) = 2 atanh(s), and s is at most 1/3.
    const V high = ((q * (2.f / 13) + 2.f / 11) * q + 2.f / 9) * q + 2.f / 7;
    return max(V{}, x) + s * (((high * q + 2.f / 5) * q + 2.f / 3) * q + 2);
  }
}

}  // namespace hopgt::simd
