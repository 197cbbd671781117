// The vector types of the neighbour search, and their loads.
#pragma once

#include <bit>
#include <limits>
#include <memory>

#include "cpu/simd/mixed.h"
#include "cpu/simd/partial.h"
#include "cpu/simd/select.h"
#include "cpu/simd/transpose.h"

namespace hopgt::knn {

using simd::at_most, simd::dot_pairs, simd::load, simd::splat, simd::store, simd::store_chosen,
    simd::transpose;
using Floats = simd::Vec<float>;
using simd::Ints;
using Doubles = simd::Vec<double>;
using Longs = simd::Vec<int64_t>;
constexpr int kFloats = simd::kLanes<float>, kDoubles = simd::kLanes<double>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

constexpr float kLargest = std::numeric_limits<float>::max();

template <class T>
constexpr T round_up(T value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Uninitialised, so that the threads that fill it also take its page faults.
template <class T>
std::unique_ptr<T[]> allocate(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

template <class V>
HOPGT_INLINE simd::Scalar<V> reduce_min(V value) {
  return simd::fold<1>(value, [](auto a, auto b) { return simd::min(a, b); })[0];
}

HOPGT_INLINE Doubles load_doubles(const double* from) { return load<Doubles>(from); }

HOPGT_INLINE Doubles load_doubles(const float* from) { return simd::load_as_doubles(from); }

HOPGT_INLINE Floats load_first(const float* from, int count) {
  return simd::load_first<Floats>(from, count);
}

HOPGT_INLINE Doubles load_first(const double* from, int count) {
  return simd::load_first<Doubles>(from, count);
}

}  // namespace hopgt::knn
