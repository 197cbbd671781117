// The route "alone": breadth-first search from one target. It marks visited nodes with one bit
// each, so that even a large graph's marks fit the cache.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/searches/hop_partition/arrays.h"
#include "cpu/parallel.h"
#include "cpu/simd/select.h"
#include "sets.h"

namespace hopgt {

class LoneSearch {
 public:
  // `graph.sources` must be padded.
  explicit LoneSearch(const InEdges& graph)
      : num_nodes_(graph.num_rows()),
        words_(ceil_div<int64_t>(graph.num_rows(), 64)),
        starts_(graph.starts.at<int64_t>()),
        sources_(graph.sources.at<int32_t>()),
        seen_(words_),
        queue_(new int32_t[graph.num_rows() + kPadding]) {}

  // Calls visit(hop, nodes) for hops 0 to `num_hops`, while they are not empty. The nodes are
  // padded, and `visit` may reorder them. Each edge takes 1 from `budget`; below 0 the search
  // stops.
  template <class Visit>
  void run(int64_t target, int64_t num_hops, int64_t& budget, Visit visit) {
    int32_t *begin = queue_.get(), *end = begin + 1;
    *begin = static_cast<int32_t>(target);
    seen_[target >> 6] = uint64_t{1} << (target & 63);
    for (int64_t hop = 0; begin < end; ++hop) {
      const std::span<int32_t> nodes(begin, end);
      visit(hop, nodes);
      if (hop == num_hops || end - queue_.get() == num_nodes_) break;
      int64_t edges = 0;
      for (const int32_t node : nodes) {
        edges += starts_[node + 1] - starts_[node];
        __builtin_prefetch(sources_ + starts_[node]);
      }
      if ((budget -= edges) < 0) break;
      if (edges > 4096 || hop % 1024 == 1023) check_interrupt();
      begin = std::exchange(end, expand(nodes, end));
    }
    uint64_t* const seen = seen_.data();
    if ((end - queue_.get()) * 4 > words_) {
      std::fill_n(seen, words_, 0);
    } else {
      for (const int32_t node : std::span(queue_.get(), end)) seen[node >> 6] = 0;
    }
  }

 private:
  // Short rows are first copied side by side, which spares each the unpredictable end of a loop.
  int32_t* expand(std::span<const int32_t> nodes, int32_t* end) {
    constexpr int kGathered = 1024;
    int32_t gathered[kGathered + kPadding];
    int64_t size = 0;
    for (const int32_t node : nodes) {
      const int32_t* const row = sources_ + starts_[node];
      const int64_t degree = starts_[node + 1] - starts_[node];
      if (degree > kPadding) {
        const bool mostly_seen = 2 * (end - queue_.get()) > num_nodes_;
        end = mostly_seen ? append_few_new(row, degree, end) : append_new(row, degree, end);
        continue;
      }
      std::memcpy(gathered + size, row, kPadding * sizeof(int32_t));
      size += degree;
      if (size >= kGathered) end = append_new(gathered, std::exchange(size, 0), end);
    }
    return append_new(gathered, size, end);
  }

  HOPGT_INLINE int32_t* append_new(const int32_t* nodes, int64_t size, int32_t* end) {
    uint64_t* const seen = seen_.data();
    for (const uint32_t node : std::span(nodes, size)) {
      const uint64_t before = seen[node >> 6];
      seen[node >> 6] = before | uint64_t{1} << (node & 63);
      *end = node;
      end += ~before >> (node & 63) & 1;
    }
    return end;
  }

  // Marks that are written and read again at once make each edge wait for the last. So this first
  // drops, by reads alone, the nodes that were seen before.
  int32_t* append_few_new(const int32_t* nodes, int64_t size, int32_t* end) {
    constexpr int64_t kAtOnce = 64;
    const uint64_t* const seen = seen_.data();
    for (int64_t first = 0; first < size; first += kAtOnce) {
      int32_t unseen[kAtOnce], count = 0;
      for (const uint32_t node : std::span(nodes + first, std::min(kAtOnce, size - first))) {
        unseen[count] = node;
        count += ~seen[node >> 6] >> (node & 63) & 1;
      }
      end = append_new(unseen, count, end);
    }
    return end;
  }

  int64_t num_nodes_, words_;
  const int64_t* starts_;
  const int32_t* sources_;
  ZeroedArray<uint64_t> seen_;  // All zero between runs.
  std::unique_ptr<int32_t[]> queue_;
};

}  // namespace hopgt
