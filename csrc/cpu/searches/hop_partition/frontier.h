// Transposes a multi-source frontier, which has a bit per target for each node, into the nodes of
// each target.
#pragma once

#include "cpu/searches/hop_partition/search.h"

namespace hopgt {

// Transposes the 64 x 64 bit matrix in each lane, by swapping ever smaller off-diagonal blocks.
template <class Bits>
HOPGT_INLINE void transpose_bits(const Bits* from, Bits* to) {
  const auto swap_blocks = [](Bits(&x)[8], int apart, int shift, uint64_t low) {
    for (int i = 0; i < 8; ++i) {
      if (i & apart) continue;
      const Bits moved = ((x[i] >> shift) ^ x[i + apart]) & low;
      x[i] ^= moved << shift;
      x[i + apart] ^= moved;
    }
  };
  Bits x[8];
  for (int first = 0; first < 8; ++first) {
    for (int i = 0; i < 8; ++i) x[i] = from[first + 8 * i];
    swap_blocks(x, 4, 32, 0x00000000FFFFFFFF);
    swap_blocks(x, 2, 16, 0x0000FFFF0000FFFF);
    swap_blocks(x, 1, 8, 0x00FF00FF00FF00FF);
    for (int i = 0; i < 8; ++i) to[first + 8 * i] = x[i];
  }
  for (int first = 0; first < 64; first += 8) {
    for (int i = 0; i < 8; ++i) x[i] = to[first + i];
    swap_blocks(x, 4, 4, 0x0F0F0F0F0F0F0F0F);
    swap_blocks(x, 2, 2, 0x3333333333333333);
    swap_blocks(x, 1, 1, 0x5555555555555555);
    for (int i = 0; i < 8; ++i) to[first + i] = x[i];
  }
}

// Calls pair(row, node) for each set bit, with `row` counted within the batch.
template <int Words, class Pair>
HOPGT_INLINE void for_each_pair(const Frontier<Words>& frontier, Pair pair) {
  for (const int32_t node : frontier.nodes) {
    for (int word = 0; word < Words; ++word) {
      for (uint64_t bits = frontier.reached_by[node][word]; bits; bits &= bits - 1) {
        pair(64 * word + std::countr_zero(bits), node);
      }
    }
  }
}

// Adds to `sizes[b]` how many of `size` words have bit b. A vector of bytes counts a word at once.
HOPGT_INLINE void count_bits(int64_t size, auto word_at, int32_t* sizes) {
  using Bytes = simd::Vec<uint64_t>;
  constexpr int kLanes = simd::kLanes<uint64_t>, kVectors = 8 / kLanes;
  for (int64_t first = 0; first < size; first += 255) {
    Bytes counters[kVectors] = {};  // Byte b of lane l counts bit 8 b + l.
    for (int64_t index = first, end = std::min(size, first + 255); index < end; ++index) {
      const Bytes bits = simd::splat<Bytes>(word_at(index));
      for (int i = 0; i < kVectors; ++i)
        counters[i] += bits >> (simd::iota<Bytes>() + i * kLanes) & 0x0101010101010101;
    }
    uint8_t bytes[8][8];
    std::memcpy(bytes, counters, sizeof bytes);
    for (int bit = 0; bit < 64; ++bit) sizes[bit] += bytes[bit % 8][bit / 8];
  }
}

// Adds each target's number of nodes to `sizes`.
template <int Words>
void count_pairs(const Frontier<Words>& frontier, int32_t* sizes) {
  for (size_t first = 0; first < frontier.nodes.size(); first += 255) {  // These stay in the cache.
    const auto nodes = frontier.nodes.subspan(first);
    for (int word = 0; word < Words; ++word) {
      const auto word_at = [&](int64_t index) { return frontier.reached_by[nodes[index]][word]; };
      count_bits(std::min<size_t>(255, nodes.size()), word_at, sizes + 64 * word);
    }
  }
}

// Whether transposing all nodes is cheaper than visiting the set bits, judged on a sample.
template <int Words>
bool is_dense(const Frontier<Words>& frontier, int64_t num_nodes) {
  if (!frontier.is_large) return false;
  const size_t step = frontier.nodes.size() / 64 + 1;
  int64_t pairs = 0;
  for (size_t index = 0; index < frontier.nodes.size(); index += step) {
    for (int word = 0; word < Words; ++word) {
      pairs += std::popcount(frontier.reached_by[frontier.nodes[index]][word]) * step;
    }
  }
  return pairs * 2 > num_nodes * Words;
}

constexpr int kBlocksAtOnce = 8;  // A cache line of a bitmap.

// Calls line(row, first_block, words, count) with up to kBlocksAtOnce words of each row's bitmap.
template <int Words, class Line>
HOPGT_INLINE void for_each_line(const Frontier<Words>& frontier, int64_t num_nodes, Line line) {
  const int64_t blocks = ceil_div<int64_t>(num_nodes, 64);
  TargetBits<Words> transposed[kBlocksAtOnce][64] = {};
  for (int64_t first = 0; first < blocks; first += kBlocksAtOnce) {
    const int count = static_cast<int>(std::min<int64_t>(kBlocksAtOnce, blocks - first));
    for (int block = 0; block < count; ++block) {
      transpose_bits(frontier.reached_by + 64 * (first + block), transposed[block]);
    }
    for (int row = 0; row < std::ssize(frontier.rows); ++row) {
      uint64_t words[kBlocksAtOnce];
      for (int block = 0; block < kBlocksAtOnce; ++block) {
        words[block] = transposed[block][row % 64][row / 64];
      }
      if (count == kBlocksAtOnce) {
        line(row, first, words, kBlocksAtOnce);
      } else {
        line(row, first, words, count);
      }
    }
  }
}

}  // namespace hopgt
