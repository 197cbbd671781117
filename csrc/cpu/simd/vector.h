// Vectors on the compiler's extensions. Operators, `mask ? a : b` and mixing with scalars are built
// in, and `a * b + c` becomes an FMA where the instruction set has one.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HOPGT_INLINE inline __attribute__((always_inline))
#define HOPGT_INLINED __attribute__((always_inline))  // The same, for a lambda.
#define HOPGT_UNROLL _Pragma("GCC unroll 16")

namespace hopgt::simd {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kRegisters = 32;
#else
constexpr int kBytes = 16, kRegisters = 16;
#endif

// Decaying states and tiny weights end up subnormal, where an x86 operation can take 100 cycles.
#ifdef __SSE2__
struct FlushSubnormals {
  FlushSubnormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before); }
  const unsigned before = _mm_getcsr();
};
#else
struct FlushSubnormals {};  // Arm's flag would also zero subnormal inputs, so it is left alone.
#endif

template <class T>
constexpr int kLanes = kBytes / sizeof(T);

template <class T, int Lanes>
struct VecOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VecOf<T, Lanes>::type;

using Ints = Vec<int32_t>;

template <class V>
using Scalar = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kSize = sizeof(V) / sizeof(Scalar<V>);

// What comparing two vectors gives: integers of the same width, all ones where true.
template <class V>
using Mask = decltype(V{} < V{});

template <class V>
HOPGT_INLINE V load(const Scalar<V>* from) {
  typedef V Unaligned __attribute__((aligned(sizeof(Scalar<V>))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class V>
HOPGT_INLINE void store(Scalar<V>* to, V value) {
  typedef V Unaligned __attribute__((aligned(sizeof(Scalar<V>))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

template <class V>
HOPGT_INLINE void add_to(Scalar<V>* to, V value) {
  store(to, load<V>(to) + value);
}

template <class V>
HOPGT_INLINE V splat(Scalar<V> value) {
  return value - V{};
}

// 0, 1, 2, ...
template <class V>
HOPGT_INLINE V iota() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return V{static_cast<Scalar<V>>(I)...};
  }(std::make_integer_sequence<int, kSize<V>>{});
}

// Both give `b` where either is NaN, as the x86 instructions do.
template <class V>
HOPGT_INLINE V max(V a, V b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_max_ps(0xFFFF, a, b);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
HOPGT_INLINE V min(V a, V b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_min_ps(0xFFFF, a, b);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

// Lane i of the result is lane Pick(i) of the concatenation of `a` and `b`.
template <auto Pick, class V, int... I>
HOPGT_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Pick(I)...});
#endif
}

template <auto Pick, class V>
HOPGT_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kSize<V>>{});
}

template <int Index, class V>
HOPGT_INLINE auto half(V value) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#if defined(__clang__) || __GNUC__ >= 12
    return __builtin_shufflevector(value, value, (Index * kSize<V> / 2 + I)...);
#else
    return Vec<Scalar<V>, sizeof...(I)>{value[Index * kSize<V> / 2 + I]...};
#endif
  }(std::make_integer_sequence<int, kSize<V> / 2>{});
}

// Combines the halves of `value` until `Lanes` are left.
template <int Lanes, class V, class Combine>
HOPGT_INLINE auto fold(V value, Combine combine) {
  if constexpr (kSize<V> <= Lanes) {
    return value;
  } else {
    return fold<Lanes>(combine(half<0>(value), half<1>(value)), combine);
  }
}

template <class V>
HOPGT_INLINE Scalar<V> reduce_sum(V value) {
  return fold<1>(value, [](auto a, auto b) { return a + b; })[0];
}

template <class V>
HOPGT_INLINE Scalar<V> reduce_max(V value) {
  return fold<1>(value, [](auto a, auto b) { return max(a, b); })[0];
}

// Whether any bit of an integer vector is set.
template <class V>
HOPGT_INLINE bool any(V bits) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) return _mm512_test_epi32_mask((__m512i)bits, (__m512i)bits);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
#endif
#ifdef __aarch64__
  if constexpr (sizeof(V) == 16) return vmaxvq_u32((uint32x4_t)bits) != 0;
#endif
  return fold<1>(bits, [](auto a, auto b) { return a | b; })[0] != 0;
}

// Within 2 ulp. NaN stays NaN, and results near the subnormal range, which is slow, are zero.
template <class V>
HOPGT_INLINE V exp(V x) {
  if constexpr (std::is_same_v<Scalar<V>, double>) {
    for (int lane = 0; lane < kSize<V>; ++lane) x[lane] = std::exp(x[lane]);
    return x;
  } else {
    using Bits = Vec<uint32_t, kSize<V>>;
    constexpr float kLowest = -86.0f, kHighest = 89.0f;
    constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer.
    const V clamped = min(splat<V>(kHighest), max(splat<V>(kLowest), x));
    const V rounded = clamped * 1.44269504f + kRound, n = rounded - kRound;
    const V r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;
    // Twice a minimax fit of e^r, since the scale is 2^(n - 1): 2^128 has no float.
    V twice = r * (2 * 1.38146e-3f) + 2 * 8.36871e-3f;
    twice = twice * r + 2 * 4.166839e-2f;
    twice = twice * r + 2 * 1.6666521e-1f;
    twice = twice * r + 2 * 4.9999994e-1f;
    twice = (twice * r + 2.0f) * r + 2.0f;
    const V scale = (V)(((Bits)rounded + 126u) << 23);
    return x < kLowest ? V{} : twice * scale;
  }
}

}  // namespace hopgt::simd
