// Picks lanes out of vectors, and ranks short arrays, without branching on their values.
#pragma once

#include <array>
#include <bit>

#include "cpu/simd/vector.h"

namespace hopgt::simd {

constexpr int kInts = kLanes<int32_t>;

// Bit i says whether a[i] <= b[i]. `V` has float, double, int32_t or int64_t.
template <class V>
HOPGT_INLINE unsigned at_most(V a, V b) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(Scalar<V>) == 4;
#if defined(__AVX512F__)
  if (std::is_integral_v<Scalar<V>>) {
    return kSingle ? _mm512_cmple_epi32_mask((__m512i)a, (__m512i)b)
                   : _mm512_cmple_epi64_mask((__m512i)a, (__m512i)b);
  }
  return kSingle ? _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_LE_OQ)
                 : _mm512_cmp_pd_mask((__m512d)a, (__m512d)b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return kSingle ? _mm256_movemask_ps((__m256)(a <= b)) : _mm256_movemask_pd((__m256d)(a <= b));
#elif defined(__SSE2__)
  return kSingle ? _mm_movemask_ps((__m128)(a <= b)) : _mm_movemask_pd((__m128d)(a <= b));
#elif defined(__aarch64__)
  return kSingle ? vaddvq_u32((uint32x4_t)(a <= b) & uint32x4_t{1, 2, 4, 8})
                 : vaddvq_u64((uint64x2_t)(a <= b) & uint64x2_t{1, 2});
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kSize<V>; ++lane) bits |= (a[lane] <= b[lane]) << lane;
  return bits;
#endif
}

// Bit i says whether lane i is negative.
HOPGT_INLINE unsigned negative(Ints values) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)values);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)values);
#else
  return at_most(values, splat<Ints>(-1));
#endif
}

// For each set of lanes, the parts of the vector that they hold. An `Entry` has a byte for each
// part: 8 words for AVX2's permutation, or 16 bytes for NEON's.
template <int Lanes, class Entry>
inline constexpr auto kChosenParts = [] {
  constexpr int kParts = sizeof(Entry);
  std::array<Entry, 1 << Lanes> table{};
  for (int bits = 0; bits < 1 << Lanes; ++bits) {
    for (int part = kParts - 1; part >= 0; --part) {
      if (bits >> (part * Lanes / kParts) & 1) table[bits] = table[bits] << 8 | part;
    }
  }
  return table;
}();

// Stores the lanes named by `bits` side by side, and counts them. It may write a whole vector.
template <class V>
HOPGT_INLINE int store_chosen(Scalar<V>* to, V values, unsigned bits) {
#if defined(__AVX512F__)
  // Merging into `values` avoids a false dependency of the zeroing form on AMD.
  const __m512i words = (__m512i)values;
  store(to, kSize<V> == 16 ? (V)_mm512_mask_compress_epi32(words, bits, words)
                           : (V)_mm512_mask_compress_epi64(words, bits, words));
  return std::popcount(bits);
#elif defined(__AVX2__)
  const __m128i words = _mm_cvtsi64_si128(kChosenParts<kSize<V>, uint64_t>[bits]);
  store(to, (V)_mm256_permutevar8x32_epi32((__m256i)values, _mm256_cvtepu8_epi32(words)));
  return std::popcount(bits);
#elif defined(__aarch64__)
  const auto bytes = std::bit_cast<uint8x16_t>(kChosenParts<kSize<V>, __uint128_t>[bits]);
  store(to, (V)vqtbl1q_u8((uint8x16_t)values, bytes));
  return std::popcount(bits);
#else
  int count = 0;
  for (int lane = 0; lane < kSize<V>; ++lane) {
    to[count] = values[lane];
    count += bits >> lane & 1;
  }
  return count;
#endif
}

inline constexpr auto kBitPositions = [] {
  std::array<std::array<int32_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    for (unsigned bits = byte, count = 0; bits; bits &= bits - 1) {
      table[byte][count++] = std::countr_zero(bits);
    }
  }
  return table;
}();

// Writes the positions of the set bits, plus `first`, and may overhang them by a vector.
HOPGT_INLINE int32_t* store_set_bits(uint64_t bits, int32_t first, int32_t* out) {
  const int count = std::popcount(bits);
  if (count <= 6) {
    for (int i = 0; i < 6; ++i, bits &= bits - 1) out[i] = first + std::countr_zero(bits);
    return out + count;
  }
#ifdef __AVX512F__
  for (int bit = 0; bit < 64; bit += 16) {
    const auto nodes = (__m512i)(iota<Vec<int32_t>>() + (first + bit));
    const uint16_t mask = static_cast<uint16_t>(bits >> bit);
    _mm512_storeu_si512(out, _mm512_mask_compress_epi32(nodes, mask, nodes));
    out += std::popcount(mask);
  }
#else
  for (int bit = 0; bit < 64; bit += 8) {
    const uint8_t byte = static_cast<uint8_t>(bits >> bit);
    store(out, load<Vec<int32_t, 8>>(kBitPositions[byte].data()) + (first + bit));
    out += std::popcount(byte);
  }
#endif
  return out;
}

// Adds `value` to both sums where a > b.
// One sum goes to the add units and one to the FMA units, since AMD's compare on the former.
template <class V>
HOPGT_INLINE void add_where_greater(V a, V b, V value, V& first, V& second) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    const __mmask16 where = _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
    first = _mm512_mask3_fmadd_ps(value, splat<V>(1), first, where);
    second = _mm512_mask_add_ps(second, where, second, value);
    return;
  }
#endif
  const V gated = a > b ? value : V{};
  second += gated;
#ifdef __FMA__
  if constexpr (sizeof(V) == 32) {
    first = _mm256_fmadd_ps(gated, splat<V>(1), first);
    return;
  }
#endif
  first += gated;
}

// Lane i is the lane of `table` that lane i of `places` names, modulo the number of lanes.
HOPGT_INLINE Vec<uint32_t> permute(Vec<uint32_t> table, Vec<uint32_t> places) {
#if defined(__AVX512F__)
  return (Vec<uint32_t>)_mm512_maskz_permutexvar_epi32(0xFFFF, (__m512i)places, (__m512i)table);
#elif defined(__AVX2__)
  return (Vec<uint32_t>)_mm256_permutevar8x32_epi32((__m256i)table, (__m256i)places);
#else
  for (int lane = 0; lane < kInts; ++lane) places[lane] = table[places[lane] % kInts];
  return places;
#endif
}

// For each lane of `own`, the number of smaller keys.
template <int Vectors>
HOPGT_INLINE void count_smaller(const int32_t* keys, int size, const int32_t* own, int32_t* ranks) {
  Ints mine[Vectors], smaller[Vectors] = {};
  for (int v = 0; v < Vectors; ++v) mine[v] = load<Ints>(own + v * kInts);
#pragma GCC unroll 2
  for (int other = 0; other < size; ++other) {
    for (int v = 0; v < Vectors; ++v) {
      if constexpr (kInts == 16) {  // The same sum, in the form that takes two instructions.
        smaller[v] = keys[other] < mine[v] ? smaller[v] + 1 : smaller[v];
      } else {
        smaller[v] -= keys[other] < mine[v];
      }
    }
  }
  for (int v = 0; v < Vectors; ++v) store(ranks + v * kInts, smaller[v]);
}

// `keys` and `ranks` are padded to whole vectors.
inline void rank_keys(const int32_t* keys, int size, int32_t* ranks) {
  int first = 0;
  for (; size - first > 2 * kInts; first += 3 * kInts) {
    count_smaller<3>(keys, size, keys + first, ranks + first);
  }
  if (size - first > kInts) {
    count_smaller<2>(keys, size, keys + first, ranks + first);
  } else if (size > first) {
    count_smaller<1>(keys, size, keys + first, ranks + first);
  }
}

HOPGT_INLINE void scatter(int32_t* to, const int32_t* places, const int32_t* values, int size) {
  for (int i = 0; i < size; ++i) {
    to[places[i]] = values[i];
    // Or GCC makes this a scatter instruction, which is several times slower.
    asm("" ::: "memory");
  }
}

}  // namespace hopgt::simd
