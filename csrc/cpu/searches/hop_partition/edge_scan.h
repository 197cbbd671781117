// Finds the edges into a few nodes, by a pass over an unsorted `edge_index`.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/simd/select.h"
#include "view.h"

namespace hopgt {

// A Bloom filter of a few nodes that stays in two registers, each a table of bits.
class NodeSieve {
  using Words = simd::Vec<uint32_t>;
  static constexpr int kWords = simd::kSize<Words>, kHashBits = std::countr_zero(32u * kWords);

 public:
  // Narrower vectors have no quick look-up, and so few bits would let most nodes pass.
  static constexpr size_t kMostNodes = kWords >= 8 ? 2 * kWords : 0;

  void add(uint32_t node) {
    by_id_[node / 32 % kWords] |= 1u << node % 32;
    by_hash_[hash(node) / 32] |= 1u << hash(node) % 32;
  }

  // Passes whole vectors of `nodes[first .. end)` that hold none of those added.
  int64_t skip(const int64_t* nodes, int64_t first, int64_t end) const {
    using Longs = simd::Vec<int64_t>;
    for (; first + kWords <= end; first += kWords) {
      __builtin_prefetch(nodes + first + 256), __builtin_prefetch(nodes + first + 256 + kWords / 2);
      const Words some = (Words)(simd::load<Longs>(nodes + first) |
                                 simd::load<Longs>(nodes + first + kWords / 2) << 32);
      if (simd::any(look_up(by_id_, some) & look_up(by_hash_, hash(some)) & 1)) break;
    }
    return first;
  }

 private:
  template <class T>
  static T hash(T node) {
    return node * 0x9E3779B1u >> (32 - kHashBits);
  }

  // In the lowest bit. The places wrap around.
  static Words look_up(Words table, Words places) {
    return simd::permute(table, places >> 5) >> (places & 31);
  }

  Words by_id_ = {}, by_hash_ = {};
};

class EdgeScan {
 public:
  // There must be a node.
  EdgeScan(const View& edge_index, int64_t num_nodes, std::span<const int64_t> nodes)
      : destinations_(edge_index.at<int64_t>(1)),
        step_(edge_index.stride[1]),
        lowest_(std::ranges::min(nodes)),
        highest_(std::ranges::max(nodes)),
        is_narrow_(step_ == 1 && (highest_ - lowest_) * 256 < num_nodes),
        is_sieved_(step_ == 1 && nodes.size() <= NodeSieve::kMostNodes),
        fold_(nodes.size() < 4096 ? 2047 : kUnfolded),
        words_(ceil_div<int64_t>(num_nodes, 64)),
        folded_(std::min(words_.size() - 1, fold_) + 1) {
    for (const uint64_t node : nodes) {
      words_[node >> 6] |= uint64_t{1} << (node & 63);
      folded_[node >> 6 & fold_] |= uint64_t{1} << (node & 63);
      if (is_sieved_) sieve_.add(static_cast<uint32_t>(node));
    }
  }

  // Those among the edges [first, end), in order.
  std::vector<int64_t> find(int64_t first, int64_t end) const {
    constexpr int kGroup = 8;
    std::vector<int64_t> found;
    for (; first < end; first += kGroup) {
      if (is_narrow_) {
        first = skip_outside(first, end);
      } else if (is_sieved_) {
        first = sieve_.skip(destinations_, first, end);
      }
      if (first + kGroup <= end) {
        __builtin_prefetch(destinations_ + (first + 256) * step_);
        uint64_t any = 0;
        HOPGT_UNROLL
        for (int i = 0; i < kGroup; ++i) any |= mark(folded_, fold_, first + i);
        if (!(any & 1)) continue;
      }
      int64_t hits[kGroup], count = 0;
      for (int64_t edge = first; edge < std::min(end, first + kGroup); ++edge) {
        hits[count] = edge;
        count += mark(words_, kUnfolded, edge) & 1;
      }
      found.insert(found.end(), hits, hits + count);
    }
    return found;
  }

 private:
  static constexpr size_t kUnfolded = ~size_t{0};

  // In the lowest bit.
  uint64_t mark(const std::vector<uint64_t>& words, size_t fold, int64_t edge) const {
    const uint64_t node = destinations_[edge * step_];
    return words[node >> 6 & fold] >> (node & 63);
  }

  // Passes runs of 32 edges whose destinations all lie outside the nodes' range.
  int64_t skip_outside(int64_t first, int64_t end) const {
    using Longs = simd::Vec<int64_t>;
    for (; first + 32 <= end; first += 32) {
      Longs signs = ~Longs{};
      for (int i = 0; i < 32; i += simd::kSize<Longs>) {
        const Longs some = simd::load<Longs>(destinations_ + first + i);
        signs &= (some - lowest_) | (highest_ - some);
      }
      if (simd::any(~signs & INT64_MIN)) break;
    }
    return first;
  }

  const int64_t* const destinations_;
  const int64_t step_, lowest_, highest_;
  const bool is_narrow_, is_sieved_;
  const size_t fold_;
  // A bit for each node. Folded to fit the first cache, they still rule out nearly every edge.
  std::vector<uint64_t> words_, folded_;
  NodeSieve sieve_;
};

}  // namespace hopgt
