// Loads and stores of a vector's first lanes. None touches memory past `count` elements.
#pragma once

#include "cpu/simd/vector.h"

namespace hopgt::simd {

// The other lanes are zero.
template <class V>
HOPGT_INLINE V load_first(const Scalar<V>* from, int64_t count) {
#ifdef __AVX512F__
  [[maybe_unused]] const unsigned mask = (1u << count) - 1;
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (std::is_same_v<V, Vec<double, 8>>) return _mm512_maskz_loadu_pd(mask, from);
  if constexpr (std::is_same_v<V, Vec<uint16_t, 16>>)
    return (V)_mm256_maskz_loadu_epi16(mask, from);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) {
    return _mm256_maskload_ps(from,
                              (__m256i)(iota<Vec<int32_t, 8>>() < static_cast<int32_t>(count)));
  }
  if constexpr (std::is_same_v<V, Vec<double, 4>>) {
    return _mm256_maskload_pd(from, (__m256i)(iota<Vec<int64_t, 4>>() < count));
  }
#endif
  if (count == kSize<V>) return load<V>(from);
  // Writing single lanes would go through memory, and stall the load of the whole vector.
  V values = {};
  for (int lane = 0; lane < count; ++lane) {
    values = iota<V>() == static_cast<Scalar<V>>(lane) ? splat<V>(from[lane]) : values;
  }
  return values;
}

template <class V>
HOPGT_INLINE void store_first(Scalar<V>* to, int64_t count, V value) {
#ifdef __AVX512F__
  [[maybe_unused]] const unsigned mask = (1u << count) - 1;
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_mask_storeu_ps(to, mask, value);
  if constexpr (std::is_same_v<V, Vec<uint16_t, 16>>)
    return _mm256_mask_storeu_epi16(to, mask, (__m256i)value);
#endif
  if (count == kSize<V>) return store(to, value);
  const auto* from = reinterpret_cast<const Scalar<V>*>(&value);
  HOPGT_UNROLL
  for (int part = kSize<V> / 2; part > 0; part /= 2) {
    if (!(count & part)) continue;
    std::memcpy(to, from, part * sizeof(*to));
    to += part, from += part;
  }
}

}  // namespace hopgt::simd
