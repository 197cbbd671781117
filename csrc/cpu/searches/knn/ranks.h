// Sorting and selection for short arrays, by counting: size² / lanes steps, none of which branches.
#pragma once

#include "cpu/searches/knn/types.h"

namespace hopgt::knn {

// Up to here counting beats std::sort.
constexpr int kMostCounted = 32 * kFloats;

// Orders floats by their leading bits. Negative ones count as zero.
class RoughOrder {
 public:
  // `values` must be readable up to a multiple of kFloats.
  RoughOrder(const float* values, int size);

  // Where the value of this rank stands in `values`.
  int place(int rank) const { return keys_[rank] & place_bits_; }

  // That value, rounded down and up. Ranks with equal bounds are in no particular order.
  float lower(int rank) const { return std::bit_cast<float>(keys_[rank] & ~place_bits_); }
  float upper(int rank) const { return std::bit_cast<float>(keys_[rank] | place_bits_); }

  // The same for a vector of ranks. Past the last, they are infinite and NaN.
  Floats lowers(int first) const { return (Floats)(load<Ints>(keys_ + first) & ~place_bits_); }
  Floats uppers(int first) const { return (Floats)(load<Ints>(keys_ + first) | place_bits_); }

 private:
  int32_t place_bits_;
  int32_t keys_[kMostCounted + kFloats + 1];
};

// A number with at least k of the values at or below it, and no more than k + tolerance unless they
// all but tie. At least FLT_MAX if fewer than k are finite. `size` is a multiple of kFloats.
float kth_bound(const float* values, int64_t size, int64_t k, int64_t tolerance);

}  // namespace hopgt::knn
