// The uniform sample of `max_per_hop`: the `keep` nodes with the lowest hashes, in O(keep) space.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/searches/hop_partition/arrays.h"
#include "cpu/simd/select.h"
#include "random.h"

namespace hopgt {

class Sample {
 public:
  void reset(uint32_t stream, int64_t keep) {
    stream_ = stream, keep_ = keep, highest_ = INT32_MAX, size_ = hashed_ = 0;
  }

  HOPGT_INLINE void add(int32_t node) {
    if (size_ == capacity_) make_room();
    nodes_[size_++] = node;
  }

  void add(std::span<const int32_t> nodes) {
    while (!nodes.empty()) {
      if (size_ == capacity_) make_room();
      const size_t count = std::min<size_t>(nodes.size(), capacity_ - size_);
      std::copy_n(nodes.begin(), count, &nodes_[size_]);
      size_ += count;
      nodes = nodes.subspan(count);
    }
  }

  // Padded, and in the order in which they came.
  std::span<int32_t> nodes() {
    if (size_ > keep_) prune(0);
    return {nodes_.data(), static_cast<size_t>(size_)};
  }

 private:
  using Ints = simd::Ints;
  static constexpr int kInts = simd::kInts;

  void make_room() {
    if (size_ >= 3 * keep_ + 64) return prune(keep_);
    capacity_ = std::min(2 * capacity_ + 64, 3 * keep_ + 64);
    nodes_.resize(capacity_ + kPadding);
    keys_.resize(capacity_ + kPadding);
  }

  // Leaves at most `surplus` nodes too many.
  void prune(int64_t surplus) {
    for (int64_t i = hashed_; i < size_; i += kInts) {
      const auto nodes = (simd::Vec<uint32_t>)simd::load<Ints>(&nodes_[i]);
      // Flipping the sign makes the signed order the unsigned one.
      simd::store(&keys_[i], (Ints)random_bits(stream_, nodes) ^ INT32_MIN);
    }
    // The keys are distinct and uniform, so interpolation finds a bound in a few steps.
    int64_t low = INT32_MIN - int64_t{1}, below_low = 0, below_high = count_up_to(highest_);
    while (below_high > keep_ + surplus) {
      const double share = (keep_ + 0.5 * surplus - below_low) / (below_high - below_low);
      const int64_t middle = low + std::max<int64_t>(1, share * (highest_ - low));
      const int64_t below = count_up_to(static_cast<int32_t>(middle));
      if (below < keep_) {
        low = middle, below_low = below;
      } else {
        highest_ = static_cast<int32_t>(middle), below_high = below;
      }
    }
    int64_t kept = 0;
    for_each_vector(highest_, [&](int64_t i, unsigned chosen) {
      simd::store_chosen(&nodes_[kept], simd::load<Ints>(&nodes_[i]), chosen);
      kept += simd::store_chosen(&keys_[kept], simd::load<Ints>(&keys_[i]), chosen);
    });
    size_ = hashed_ = kept;
  }

  // Calls visit(first place, the lanes whose keys are at most `bound`).
  HOPGT_INLINE void for_each_vector(int32_t bound, auto visit) const {
    for (int64_t i = 0, size = size_; i < size; i += kInts) {
      const unsigned real = (1u << std::min<int64_t>(size - i, kInts)) - 1;
      visit(i, simd::at_most(simd::load<Ints>(&keys_[i]), simd::splat<Ints>(bound)) & real);
    }
  }

  int64_t count_up_to(int32_t bound) const {
    int64_t count = 0;
    for_each_vector(bound, [&](int64_t, unsigned chosen) { count += std::popcount(chosen); });
    return count;
  }

  uint32_t stream_;
  int32_t highest_;
  int64_t keep_, size_, hashed_, capacity_ = 0;
  std::vector<int32_t> nodes_, keys_;
};

}  // namespace hopgt
