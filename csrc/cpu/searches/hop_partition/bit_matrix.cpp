#include "cpu/searches/hop_partition/bit_matrix.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/searches/hop_partition/hop_partition.h"

namespace hopgt {
namespace {

constexpr int kMostWords = 8;

void for_each_node(const uint64_t* set, int64_t words, auto visit) {
  for (int word = 0; word < words; ++word) {
    for (uint64_t bits = set[word]; bits; bits &= bits - 1) {
      visit(64 * word + std::countr_zero(bits));
    }
  }
}

}  // namespace

// A target may visit every node, while a joint search follows each edge once for 64 or more.
bool BitMatrixSearch::suits(int64_t num_nodes, int64_t edges, int64_t targets) {
  return num_nodes <= 64 * kMostWords && targets * num_nodes <= 16 * (edges + num_nodes) + 8192;
}

BitMatrixSearch::BitMatrixSearch(const View& edge_index, int64_t num_nodes,
                                 std::span<const int64_t> targets, int64_t num_hops)
    : num_nodes_(num_nodes),
      words_(ceil_div<int64_t>(num_nodes, 64)),
      sets_(targets.size() * (num_hops + 1) * words_) {
  if (words_ <= 1) {
    search<1>(edge_index, targets, num_hops);
  } else if (words_ <= 4) {
    search<4>(edge_index, targets, num_hops);
  } else {
    search<kMostWords>(edge_index, targets, num_hops);
  }
}

template <int Words>
void BitMatrixSearch::search(const View& edge_index, std::span<const int64_t> targets,
                             int64_t num_hops) {
  using Set = std::array<uint64_t, Words>;
  const int64_t edges = edge_index.shape[1], words = words_;
  const uint64_t *const source = edge_index.at<uint64_t>(), *const destination = source + edges;
  alignas(64) Set sources_of[64 * Words];
  std::fill_n(sources_of, num_nodes_, Set{});
  for (int64_t edge = 0; edge < edges; ++edge) {
    sources_of[destination[edge]][source[edge] / 64] |= uint64_t{1} << source[edge] % 64;
  }
  for (size_t row = 0; row < targets.size(); ++row) {
    uint64_t* set = &sets_[row * (num_hops + 1) * words];
    Set seen = {};
    seen[targets[row] / 64] = set[targets[row] / 64] = uint64_t{1} << targets[row] % 64;
    for (int64_t hop = 1; hop <= num_hops; ++hop) {
      Set reached = seen;
      for_each_node(set, words, [&](int node) {
        for (int word = 0; word < Words; ++word) reached[word] |= sources_of[node][word];
      });
      set += words;
      for (int word = 0; word < Words; ++word) {
        if (word < words) set[word] = reached[word] & ~seen[word];
      }
      seen = reached;
    }
  }
}

std::pair<int64_t, int64_t> BitMatrixSearch::count(const View& counts, const View& starts) const {
  const uint64_t* word = sets_.data();
  for (int64_t& count : std::span(counts.at<int64_t>(), counts.numel())) {
    int64_t members = 0;
    for (const uint64_t* const end = word + words_; word < end; ++word) {
      members += std::popcount(*word);
    }
    count = members;
  }
  return lay_out(counts, starts, num_nodes_);
}

void BitMatrixSearch::fill(const Sets& sets) const {
  const int64_t rows = sets.counts.shape[0], hops = sets.counts.shape[1], words = words_;
  const int64_t* count = sets.counts.at<int64_t>();
  const uint64_t* set = sets_.data();
  int32_t* member = sets.members.at<int32_t>();
  uint64_t* bitmap = sets.bitmaps.at<uint64_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t hop = 0; hop < hops; ++hop, set += words) {
      if (is_bitmap(hop, *count++, num_nodes_)) {
        bitmap = std::copy_n(set, words, bitmap);
      } else {
        for_each_node(set, words, [&](int node) { *member++ = node; });
      }
    }
  }
}

}  // namespace hopgt
