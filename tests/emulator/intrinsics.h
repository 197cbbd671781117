// CUDA's device functions on the host.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "cuda_fp16.h"
#include "scheduler.h"

// Tests read these to count a kernel's work.
extern "C" {
[[gnu::visibility("default"), gnu::used]] inline int64_t emulator_loads = 0, emulator_launches = 0;
}

// Their alignment lets the sanitizer catch the misaligned loads that a GPU would fault on.
#define HOPGT_VECTORS(name, T)                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
HOPGT_VECTORS(int, int)
HOPGT_VECTORS(uint, unsigned)
HOPGT_VECTORS(float, float)
HOPGT_VECTORS(double, double)
#undef HOPGT_VECTORS

namespace emulator {

// A warp operation: each lane gets Rule(lane, inputs of all lanes, lanes that take part).
// Lanes that take no part have inputs of 0xFF bytes, as their values are undefined on a GPU.
template <class Rule, class Input>
auto across_lanes(unsigned mask, Input input, Rule) {
  using Output = std::invoke_result_t<Rule, int, const Input*, unsigned>;
  Output output;
  warp_collective(mask, {&input, &output}, [](const Share* shares, unsigned lanes) {
    Input inputs[32];
    std::memset(static_cast<void*>(inputs), 0xFF, sizeof inputs);
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes >> lane & 1) inputs[lane] = *static_cast<const Input*>(shares[lane].input);
    }
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes >> lane & 1)
        *static_cast<Output*>(shares[lane].output) = Rule{}(lane, inputs, lanes);
    }
  });
  return output;
}

// Each lane gets the `value` of the lane Source(lane, operand, width).
template <class T, class Source>
T shuffle(unsigned mask, T value, int operand, int width, Source) {
  static_assert(std::is_arithmetic_v<T>);
  struct Input {
    T value;
    int operand, width;
  };
  return across_lanes(mask, Input{value, operand, width}, [](int lane, const Input* in, unsigned) {
    return in[Source{}(lane, in[lane].operand, in[lane].width)].value;
  });
}

// Every lane gets the lanes' values, folded by Combine.
template <class T, class Combine>
T reduce(unsigned mask, T value, Combine) {
  static_assert(std::is_integral_v<T> && sizeof(T) == 4);
  warp_collective(mask, {&value, &value}, [](const Share* shares, unsigned lanes) {
    const auto of = [&](unsigned rest) -> T& {
      return *static_cast<T*>(shares[std::countr_zero(rest)].output);
    };
    T total = of(lanes);
    for (unsigned rest = lanes; rest &= rest - 1;) total = Combine{}(total, of(rest));
    for (unsigned rest = lanes; rest; rest &= rest - 1) of(rest) = total;
  });
  return value;
}

// PTX's mma.m16n8k16 on f16. With g = lane / 4, a.x and a.z hold 4 of the 16 features of row g, a.y
// and a.w those of row g + 8, and b those of column g. The sums are of the rows g (x, y) and g + 8
// (z, w) with the columns 2 (lane % 4) + {0, 1}. Terms are cut off at the last place of the
// largest, which is as inexact as any tensor core is known to be.
inline float4 mma_m16n8k16(int4 a, int2 b, float4 sums) {
  struct Input {
    float a[8], b[4], sums[4];
  } input;
  __half halves[12];
  std::memcpy(halves, &a, 16), std::memcpy(halves + 8, &b, 8), std::memcpy(input.sums, &sums, 16);
  for (int i = 0; i < 12; ++i) (i < 8 ? input.a[i] : input.b[i - 8]) = __half2float(halves[i]);
  return across_lanes(~0u, input, [](int lane, const Input* in, unsigned) {
    float results[4];
    for (int out = 0; out < 4; ++out) {
      const Input *rows = in + lane / 4 * 4, *columns = in + (lane % 4 * 2 + out % 2) * 4;
      float terms[17], largest = fabsf(terms[16] = in[lane].sums[out]);
      for (int i = 0; i < 16; ++i) {
        terms[i] = rows[i / 4].a[(i & 2) * 2 + out / 2 * 2 + i % 2] * columns[i / 4].b[i % 4];
        largest = std::max(largest, fabsf(terms[i]));
      }
      const float unit =
          std::bit_cast<float>(std::bit_cast<int>(std::max(largest, 0x1p-60f)) & 0x7F800000) *
          0x1p-23f;
      const float per_unit = 1 / unit;
      int total = 0;
      for (const float term : terms) total += static_cast<int>(term * per_unit);
      results[out] = total * unit;
    }
    return std::bit_cast<float4>(results);
  });
}

inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

template <class T>
using Same = std::type_identity_t<T>;

}  // namespace emulator

// clang-format off
template <class T> T min(T a, emulator::Same<T> b) { return b < a || a != a ? b : a; }
template <class T> T max(T a, emulator::Same<T> b) { return b > a || a != a ? b : a; }

inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_count(int predicate) { return emulator::block_barrier(predicate).votes; }
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) > 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::warp_collective(mask, {}, [](const emulator::Share*, unsigned) {}); }

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, source, width, [](int lane, int n, int w) { return (lane & -w) + (n & (w - 1)); });
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return emulator::shuffle(mask, value, delta, width, [](int lane, int n, int w) { return lane % w >= n ? lane - n : lane; });
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return emulator::shuffle(mask, value, delta, width, [](int lane, int n, int w) { return lane % w + n < w ? lane + n : lane; });
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  return emulator::shuffle(mask, value, flip, width, [](int lane, int n, int w) { return (lane ^ n) < (lane & -w) + w ? lane ^ n : lane; });
}

template <class T> T __reduce_add_sync(unsigned mask, T x) { return emulator::reduce(mask, x, std::plus<T>{}); }
template <class T> T __reduce_min_sync(unsigned mask, T x) { return emulator::reduce(mask, x, [](T a, T b) { return min(a, b); }); }
template <class T> T __reduce_max_sync(unsigned mask, T x) { return emulator::reduce(mask, x, [](T a, T b) { return max(a, b); }); }
inline unsigned __reduce_or_sync(unsigned mask, unsigned x) { return emulator::reduce(mask, x, std::bit_or<>{}); }
inline unsigned __ballot_sync(unsigned mask, int predicate) { return __reduce_or_sync(mask, unsigned{predicate != 0} << emulator::lane()); }
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }

// No other thread runs between a read and its write.
template <class T> T atomicExch(T* at, emulator::Same<T> x) { const T old = *at; *at = x; return old; }
template <class T> T atomicAdd(T* at, emulator::Same<T> x) { return atomicExch(at, *at + x); }
template <class T> T atomicOr(T* at, emulator::Same<T> x) { return atomicExch(at, *at | x); }
template <class T> T atomicMin(T* at, emulator::Same<T> x) { return atomicExch(at, min(*at, x)); }
template <class T> T atomicMax(T* at, emulator::Same<T> x) { return atomicExch(at, max(*at, x)); }
template <class T> T atomicCAS(T* at, emulator::Same<T> expected, emulator::Same<T> x) { return atomicExch(at, *at == expected ? x : *at); }

template <class T> T __ldg(const T* at) { return ++emulator_loads, *at; }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero<unsigned>(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }

// nvcc fuses a * b + c unless it is written with this. The host build never does.
inline double __dmul_rn(double a, double b) { return a * b; }
// clang-format on
