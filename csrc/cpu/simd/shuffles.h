// Exchanges the lanes of vectors with their positions in an array.
#pragma once

#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

namespace hopgt::simd {

// Lane i of the result is the sum of the lanes of rows[i * stride].
template <class V, int Block = 1>
HOPGT_INLINE V sum_each(const V* rows, int64_t stride) {
  if constexpr (Block == kSize<V>) {
    return *rows;
  } else {
    const V a = sum_each<V, 2 * Block>(rows, stride);
    const V b = sum_each<V, 2 * Block>(rows + Block * stride, stride);
    return alternate<Block, 0>(a, b) + alternate<Block, 1>(a, b);
  }
}

template <int Count, class Body>
HOPGT_INLINE void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, Count>{});
}

// Takes from `b` the lanes that `Row` has in vector `Index` of `Rows` interleaved rows.
template <int Rows, int Row, int Index, class V>
HOPGT_INLINE V blend_row(V a, V b) {
  return shuffle<[](int i) { return (Index * kSize<V> + i) % Rows == Row ? kSize<V> + i : i; }>(a,
                                                                                                b);
}

// Lane i of `flat`, taken as one sequence, is lane i / Rows of row i % Rows. With an odd count no
// two lanes of a row lie at the same place in their vectors, so blends and one permutation gather
// it. An even count is first parted into its even and its odd rows.
template <int Rows, class V>
HOPGT_INLINE void deinterleave(const V* flat, V* rows, int64_t step) {
  constexpr int N = kSize<V>;
  if constexpr (Rows % 2 == 0) {
    V even[Rows / 2], odd[Rows / 2];
    HOPGT_UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      even[i] = shuffle<[](int lane) { return 2 * lane; }>(flat[2 * i], flat[2 * i + 1]);
      odd[i] = shuffle<[](int lane) { return 2 * lane + 1; }>(flat[2 * i], flat[2 * i + 1]);
    }
    deinterleave<Rows / 2>(even, rows, 2 * step);
    deinterleave<Rows / 2>(odd, rows + step, 2 * step);
  } else {
    unrolled<Rows>([&]<int Row>() {
      V mixed = flat[0];
      unrolled<Rows>([&]<int I>() { mixed = blend_row<Rows, Row, I>(mixed, flat[I]); });
      rows[Row * step] = shuffle<[](int lane) { return (lane * Rows + Row) % N; }>(mixed, mixed);
    });
  }
}

template <int Rows, class V>
HOPGT_INLINE void interleave(const V* rows, int64_t step, V* flat) {
  constexpr int N = kSize<V>;
  if constexpr (Rows % 2 == 0) {
    V even[Rows / 2], odd[Rows / 2];
    interleave<Rows / 2>(rows, 2 * step, even);
    interleave<Rows / 2>(rows + step, 2 * step, odd);
    HOPGT_UNROLL
    for (int i = 0; i < Rows / 2; ++i) {
      flat[2 * i] = shuffle<[](int lane) { return lane % 2 * N + lane / 2; }>(even[i], odd[i]);
      flat[2 * i + 1] =
          shuffle<[](int lane) { return lane % 2 * N + (N + lane) / 2; }>(even[i], odd[i]);
    }
  } else {
    unrolled<Rows>([&]<int Row>() {
      const V mixed = shuffle<[](int place) {
        while (place % Rows != Row) place += N;
        return place / Rows;
      }>(rows[Row * step], rows[Row * step]);
      unrolled<Rows>(
          [&]<int I>() { flat[I] = Row == 0 ? mixed : blend_row<Rows, Row, I>(flat[I], mixed); });
    });
  }
}

}  // namespace hopgt::simd
