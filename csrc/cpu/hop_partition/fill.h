// Writes a frontier into the sets.
#pragma once

#include <limits>
#include <vector>

#include "cpu/hop_partition/frontier.h"
#include "random.h"

namespace hopgt {

HOPGT_INLINE void for_each_node(int64_t block, uint64_t bits, auto visit) {
  for (; bits; bits &= bits - 1) visit(static_cast<int32_t>(64 * block + std::countr_zero(bits)));
}

// Where one set goes.
struct Destination {
  int32_t* list;
  uint64_t* bitmap;

  HOPGT_INLINE void add(int32_t node) {
    if (list) {
      *list++ = node;
    } else {
      bitmap[node >> 6] |= uint64_t{1} << (node & 63);
    }
  }
};

// Keeps the `keep` nodes with the lowest random bits, in O(keep) space.
class Sample {
 public:
  void reset(uint32_t stream, int64_t keep) {
    stream_ = stream, keep_ = keep, highest_ = std::numeric_limits<uint32_t>::max();
    entries_.clear();
  }

  HOPGT_INLINE void add(int32_t node) {
    const uint32_t bits = random_bits<uint32_t>(stream_, node);
    if (bits > highest_) return;
    entries_.push_back(uint64_t{bits} << 32 | node);
    if (entries_.size() >= 2 * keep_) prune();
  }

  void write(Destination& destination) {
    if (entries_.size() > keep_) prune();
    for (uint64_t& entry : entries_) entry = static_cast<uint32_t>(entry);
    if (!std::ranges::is_sorted(entries_)) std::ranges::sort(entries_);
    for (const uint64_t node : entries_) destination.add(static_cast<int32_t>(node));
  }

 private:
  void prune() {
    std::nth_element(entries_.begin(), entries_.begin() + keep_ - 1, entries_.end());
    entries_.resize(keep_);
    highest_ = entries_.back() >> 32;
  }

  uint32_t stream_, highest_;
  size_t keep_;
  std::vector<uint64_t> entries_;
};

class alignas(64) Filler {
 public:
  Filler(const Sets& sets, int64_t num_nodes, int64_t keep, int64_t seed)
      : sets_(sets), num_nodes_(num_nodes), keep_(keep), seed_(seed) {}

  template <class AnyFrontier>
  void fill(const AnyFrontier& frontier) {
    const int rows = static_cast<int>(frontier.rows.size());
    bool sampling = false, only_lists = true;
    for (int row = 0; row < rows; ++row) {
      const int64_t count = *sets_.counts.at<int64_t>(frontier.rows[row], frontier.hop);
      const int64_t start = *sets_.starts.at<int64_t>(frontier.rows[row], frontier.hop);
      sampling |= count == keep_ && keep_ < num_nodes_;
      if (is_bitmap(frontier.hop, count, num_nodes_)) {
        out_[row] = {nullptr, sets_.bitmaps.at<uint64_t>(start)};
        only_lists = false;
      } else {
        out_[row] = {sets_.members.at<int32_t>(start), nullptr};
        // The next hop's list follows, and rows are too scattered for the hardware to foresee it.
        __builtin_prefetch(out_[row].list + count + 15, 1);
      }
    }
    if constexpr (!std::is_same_v<AnyFrontier, PackedFrontier>) {
      if (!sampling && is_dense(frontier, num_nodes_)) return fill_by_lines(frontier);
    }
    for (int row = 0; row < rows && !only_lists; ++row) {
      if (out_[row].bitmap) std::fill_n(out_[row].bitmap, sets_.bitmaps.shape[1], 0);
    }
    if (sampling) {
      samples_.resize(std::max<size_t>(samples_.size(), rows));
      for (int row = 0; row < rows; ++row)
        samples_[row].reset(random_stream(seed_, frontier.rows[row], 0), keep_);
      for_each_pair(frontier, [&](int row, int32_t node) { samples_[row].add(node); });
      for (int row = 0; row < rows; ++row) samples_[row].write(out_[row]);
    } else if (only_lists) {
      for_each_pair(frontier, [&](int row, int32_t node) { *out_[row].list++ = node; });
    } else {
      for_each_pair(frontier, [&](int row, int32_t node) { out_[row].add(node); });
    }
  }

 private:
  template <int Words>
  void fill_by_lines(const Frontier<Words>& frontier) {
    for_each_line(frontier, num_nodes_,
                  [&](int row, int64_t first, const uint64_t* words, int count) {
                    if (uint64_t* bitmap = out_[row].bitmap) {
                      for (int i = 0; i < count; ++i) bitmap[first + i] = words[i];
                      return;
                    }
                    int32_t* list = out_[row].list;
                    for (int i = 0; i < count; ++i)
                      for_each_node(first + i, words[i], [&](int32_t node) { *list++ = node; });
                    out_[row].list = list;
                  });
  }

  Sets sets_;
  int64_t num_nodes_, keep_, seed_;
  std::vector<Sample> samples_;
  Destination out_[WideSearch::kTargets] = {};
};

}  // namespace hopgt
