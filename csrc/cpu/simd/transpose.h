// Transposes a square of vectors in registers.
#pragma once

#include "cpu/simd/vector.h"

namespace hopgt::simd {

// The even (Odd = 0) or odd blocks of `Block` lanes, taken from `a` and `b` in turn.
template <int Block, int Odd, class V>
HOPGT_INLINE V alternate(V a, V b) {
  return shuffle<[](int i) { return (i & Block ? kSize<V> + i - Block : i) + Odd * Block; }>(a, b);
}

template <class V>
constexpr int kPartLanes = (sizeof(V) < 16 ? sizeof(V) : 16) / sizeof(Scalar<V>);

// Interleaves the low (High = 0) or high halves of every 16 bytes, which is one cheap instruction.
template <int High, class V>
HOPGT_INLINE V zip(V a, V b) {
  return shuffle<[](int i) {
    constexpr int kPart = kPartLanes<V>;
    return i % 2 * kSize<V> + i / kPart * kPart + i % kPart / 2 + High * kPart / 2;
  }>(a, b);
}

template <class V, int Block = 1>
HOPGT_INLINE void transpose(V (&rows)[kSize<V>]) {
  if constexpr (Block < kSize<V>) {
    constexpr int kPart = kPartLanes<V>, kApart = Block < kPart ? kPart / 2 / Block : Block;
    HOPGT_UNROLL
    for (int i = 0; i < kSize<V>; ++i) {
      if (i & kApart) continue;
      const V a = rows[i], b = rows[i + kApart];
      rows[i] = Block < kPart ? zip<0>(a, b) : alternate<Block, 0>(a, b);
      rows[i + kApart] = Block < kPart ? zip<1>(a, b) : alternate<Block, 1>(a, b);
    }
    transpose<V, 2 * Block>(rows);
  }
}

}  // namespace hopgt::simd
