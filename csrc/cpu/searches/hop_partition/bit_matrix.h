// The search of a graph so small that each node's sources are a few words of bits.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "sets.h"

namespace hopgt {

class BitMatrixSearch {
 public:
  static bool suits(int64_t num_nodes, int64_t edges, int64_t targets);

  // Searches at once. `edge_index` is contiguous.
  BitMatrixSearch(const View& edge_index, int64_t num_nodes, std::span<const int64_t> targets,
                  int64_t num_hops);

  // As `count_hops` and `fill_hops`.
  std::pair<int64_t, int64_t> count(const View& counts, const View& starts) const;
  void fill(const Sets& sets) const;

 private:
  template <int Words>
  void search(const View& edge_index, std::span<const int64_t> targets, int64_t num_hops);

  const int64_t num_nodes_, words_;
  std::vector<uint64_t> sets_;  // [targets, hops, words_]
};

}  // namespace hopgt
