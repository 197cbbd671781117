// Sorts distinct nodes, in time that is about linear in their number.
#pragma once

#include <span>

#include "cpu/searches/hop_partition/arrays.h"
#include "cpu/simd/select.h"

namespace hopgt {

class NodeSorter {
 public:
  explicit NodeSorter(int64_t num_nodes) : blocks_(ceil_div<int64_t>(num_nodes, 64)) {}

  // `nodes` are padded.
  void sort(int32_t* nodes, int64_t size) {
    if (size <= 1) return;
    // Marking costs the same for each node; counting grows with their number.
    if (size > kMostCounted || size >= 8 * blocks_) return by_marking(nodes, size);
    by_counting(nodes, static_cast<int>(size));
  }

 private:
  static constexpr int kMostCounted = 8 * simd::kInts;

  struct Marks {
    explicit Marks(int64_t blocks)
        : words(blocks), marked(blocks + kPadding), sorter(new NodeSorter(blocks)) {}

    ZeroedArray<uint64_t> words;  // All zero between calls.
    ZeroedArray<int32_t> marked;
    std::unique_ptr<NodeSorter> sorter;
  };

  static void by_counting(int32_t* nodes, int size) {
    alignas(64) int32_t keys[kMostCounted], ranks[kMostCounted];
    for (int i = 0; i < size; i += simd::kInts) {
      simd::store(keys + i, simd::load<simd::Ints>(nodes + i));
    }
    simd::rank_keys(keys, size, ranks);
    simd::scatter(nodes, ranks, keys, size);
  }

  // Through a bitmap, which leaves only the blocks of 64 nodes to order.
  void by_marking(int32_t* nodes, int64_t size) {
    if (!marks_) marks_ = std::make_unique<Marks>(blocks_);
    uint64_t* const words = marks_->words.data();
    int32_t* const marked = marks_->marked.data();
    int64_t count = 0;
    if (blocks_ <= 4 * size) {
      for (const int32_t node : std::span(nodes, size)) words[node >> 6] |= 1ull << (node & 63);
      for (int32_t block = 0, end = blocks_; block < end; ++block) {
        marked[count] = block;
        count += words[block] != 0;
      }
    } else {
      for (const int32_t node : std::span(nodes, size)) {
        const uint64_t before = words[node >> 6];
        words[node >> 6] = before | 1ull << (node & 63);
        marked[count] = node >> 6;
        count += before == 0;
      }
      marks_->sorter->sort(marked, count);
    }
    for (const int32_t block : std::span(marked, count)) {
      // Four at a time, since a loop over single bits ends unpredictably.
      uint64_t bits = std::exchange(words[block], 0);
      int32_t* out = std::exchange(nodes, nodes + std::popcount(bits));
      do {
        HOPGT_UNROLL
        for (int i = 0; i < 4; ++i, bits &= bits - 1) *out++ = block * 64u + std::countr_zero(bits);
      } while (bits);
    }
  }

  int64_t blocks_;
  std::unique_ptr<Marks> marks_;
};

}  // namespace hopgt
