// The route "together": multi-source breadth-first search, with a bit per target (Then et al., VLDB
// 2014).
#pragma once

#include <algorithm>
#include <bit>
#include <span>

#include "cpu/searches/hop_partition/sorter.h"
#include "cpu/parallel.h"
#include "cpu/simd/vector.h"
#include "sets.h"

namespace hopgt {

// A bit for each of 64 * Words targets.
template <int Words>
using TargetBits = simd::Vec<uint64_t, Words>;

// The nodes at one distance from a batch of targets.
template <int Words>
struct Frontier {
  std::span<const int64_t> rows;  // The row of `targets` that each bit stands for.
  int64_t hop;
  std::span<const int32_t> nodes;
  const TargetBits<Words>* reached_by;  // For every node, padded to a multiple of 64.
  bool is_large;                        // Worth a sweep over all nodes.
};

template <int Words>
class Search {
  using Bits = TargetBits<Words>;

 public:
  static constexpr int kTargets = 64 * Words;

  explicit Search(const InEdges& graph)
      : num_nodes_(graph.num_rows()),
        blocks_(ceil_div<int64_t>(num_nodes_, 64)),
        starts_(graph.starts.at<int64_t>()),
        sources_(graph.sources.at<int32_t>()),
        seen_(64 * blocks_),
        current_(64 * blocks_),
        next_(64 * blocks_),
        nodes_(num_nodes_ + kPadding),
        found_(num_nodes_ + 1),
        visited_(num_nodes_ + 1),
        sorter_(num_nodes_) {}

  // Calls visit(frontier) for hops 0 to `num_hops`, while they are not empty. `ordered` asks for
  // ascending nodes.
  template <class Visit>
  void run(const int64_t* targets, std::span<const int64_t> rows, int64_t num_hops, bool ordered,
           Visit&& visit) {
    int64_t found = 0;
    for (size_t row = 0; row < rows.size(); ++row) {
      const int64_t target = targets[rows[row]];
      if (!simd::any(next_[target])) found_[found++] = static_cast<int32_t>(target);
      next_[target][row / 64] |= uint64_t{1} << row % 64;
    }
    bool swept = false;
    for (int64_t hop = 0;; ++hop) {
      const int64_t size = swept ? settle_all() : settle(found, ordered);
      std::swap(current_, next_);
      const std::span<const int32_t> nodes(nodes_.data(), size);
      if (size) visit(Frontier<Words>{rows, hop, nodes, current_.data(), size * 8 > num_nodes_});
      if (hop == num_hops || size == 0) {
        for (const int32_t node : nodes) current_[node] = Bits{};
        break;
      }
      if (size > 4096 || hop % 1024 == 1023) check_interrupt();
      int64_t edges = 0;
      for (const int32_t node : nodes) edges += starts_[node + 1] - starts_[node];
      swept = edges * 2 > num_nodes_;
      found = swept ? push<false>(nodes) : push<true>(nodes);
    }
    for (; num_visited_ > 0; --num_visited_) seen_[visited_[num_visited_ - 1]] = Bits{};
  }

 private:
  // Moves the bits of `nodes` to their sources. With `Track`, lists those in found_.
  template <bool Track>
  int64_t push(std::span<const int32_t> nodes) {
    Bits *current = current_.data(), *next = next_.data();
    int32_t* found = found_.data();
    const int32_t* sources = sources_;
    for (const int32_t node : nodes) {
      const Bits bits = std::exchange(current[node], Bits{});
      for (int64_t edge = starts_[node], end = starts_[node + 1]; edge < end; ++edge) {
        const int32_t source = sources[edge];
        const Bits before = next[source];
        next[source] = before | bits;
        if constexpr (Track) {
          *found = source;
          found += !simd::any(before);
        }
      }
    }
    return found - found_.data();
  }

  // Drops from next_ the targets that reached a node earlier, and lists what is left in nodes_.
  template <class NodeAt>
  int64_t keep_new(int64_t candidates, NodeAt node_at) {
    Bits *seen = seen_.data(), *next = next_.data();
    int32_t *kept = nodes_.data(), *visited = visited_.data() + num_visited_;
    for (int64_t index = 0; index < candidates; ++index) {
      const int32_t node = node_at(index);
      const Bits before = seen[node], fresh = next[node] & ~before;
      next[node] = fresh;
      seen[node] = before | fresh;
      *kept = *visited = node;
      const bool is_fresh = simd::any(fresh);
      kept += is_fresh;
      visited += is_fresh & !simd::any(before);
    }
    num_visited_ = visited - visited_.data();
    return kept - nodes_.data();
  }

  int64_t settle_all() {
    return keep_new(num_nodes_, [](int64_t index) { return static_cast<int32_t>(index); });
  }

  int64_t settle(int64_t found, bool ordered) {
    const int64_t size = keep_new(found, [found = found_.data()](int64_t i) { return found[i]; });
    if (ordered) sorter_.sort(nodes_.data(), size);
    return size;
  }

  int64_t num_nodes_, blocks_, num_visited_ = 0;
  const int64_t* starts_;
  const int32_t* sources_;
  ZeroedArray<Bits> seen_, current_, next_;  // All zero between runs.
  ZeroedArray<int32_t> nodes_, found_, visited_;
  NodeSorter sorter_;
};

using WideSearch = Search<simd::kLanes<uint64_t>>;

}  // namespace hopgt
