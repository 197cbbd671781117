#include "cpu/searches/knn/ranks.h"

#include <algorithm>

namespace hopgt::knn {
namespace {

// Integers in the order of the floats.
HOPGT_INLINE Ints load_keys(const float* values) {
  return simd::max((Ints)load<Floats>(values), Ints{});
}

float kth_by_counting(const float* values, int size, int k) {
  if (size <= 0) return kLargest;
  alignas(64) int32_t keys[kMostCounted], ranks[kMostCounted];
  for (int i = 0; i < size; i += kFloats) store(keys + i, load_keys(values + i));
  simd::rank_keys(keys, size, ranks);
  Ints highest = {};
  for (int i = 0; i < size; i += kFloats) {
    highest = simd::max(highest, load<Ints>(keys + i) & (load<Ints>(ranks + i) < k));
  }
  return std::bit_cast<float>(simd::reduce_max(highest));
}

float kth_by_bisection(const float* values, int64_t size, int64_t k, int64_t tolerance) {
  Floats lowest = splat<Floats>(kLargest), highest = {};
  int64_t finite = 0;
  for (int64_t i = 0; i < size; i += kFloats) {
    const Floats value = load<Floats>(values + i);
    lowest = simd::min(lowest, value);
    highest = simd::max(highest, value <= kLargest ? value : Floats{});
    finite += std::popcount(at_most(value, splat<Floats>(kLargest)));
  }
  if (finite < k) return kLargest;
  // Bisecting the bit patterns takes few steps at any scale. Their last bits are only noise.
  int32_t low = std::max(std::bit_cast<int32_t>(reduce_min(lowest)), 0);
  int32_t high = std::max(std::bit_cast<int32_t>(simd::reduce_max(highest)), 0);
  if (k == 1) return std::bit_cast<float>(low);
  for (int64_t below_high = finite; below_high > k + tolerance && high - low > 64;) {
    const int32_t middle = low + (high - low) / 2;
    int64_t below = 0;
    for (int64_t i = 0; i < size; i += kFloats) {
      below += std::popcount(at_most(load<Floats>(values + i), (Floats)splat<Ints>(middle)));
    }
    const int32_t enough = -(below >= k);  // A branch would be mispredicted half the time.
    high += (middle - high) & enough;
    low += (middle - low) & ~enough;
    below_high += (below - below_high) & enough;
  }
  return std::bit_cast<float>(high);
}

}  // namespace

RoughOrder::RoughOrder(const float* values, int size)
    : place_bits_(std::bit_ceil<unsigned>(size) - 1) {
  if (size <= 0) return;
  alignas(64) int32_t keys[kMostCounted], ranks[kMostCounted];
  for (int i = 0; i < size; i += kFloats) {
    store(keys + i, (load_keys(values + i) & ~place_bits_) | (simd::iota<Ints>() + i));
  }
  simd::rank_keys(keys, size, ranks);
  store(keys_ + size, (Ints)splat<Floats>(kInfinity<float>));
  store(keys_ + size + 1, (Ints)splat<Floats>(kInfinity<float>));
  simd::scatter(keys_, ranks, keys, size);
}

float kth_bound(const float* values, int64_t size, int64_t k, int64_t tolerance) {
  if (size < k) return kLargest;
  return size * size <= 256 * kFloats ? kth_by_counting(values, size, k)
                                      : kth_by_bisection(values, size, k, tolerance);
}

}  // namespace hopgt::knn
