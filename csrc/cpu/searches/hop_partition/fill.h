// Writes the nodes that a search finds into the result's lists and bitmaps.
#pragma once

#include <vector>

#include "cpu/searches/hop_partition/frontier.h"
#include "cpu/searches/hop_partition/hop_partition.h"
#include "cpu/searches/hop_partition/sample.h"
#include "cpu/searches/hop_partition/subgraph.h"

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

class alignas(64) Filler {
 public:
  Filler(const Sets& sets, int64_t num_nodes, int64_t keep, int64_t seed)
      : sets_(sets), num_nodes_(num_nodes), keep_(keep), seed_(seed), sorter_(num_nodes) {}

  // One set. `nodes` are padded. Unless they ascend, they may be reordered.
  void fill(int64_t row, int64_t hop, std::span<int32_t> nodes, bool ascend) {
    nodes = sample_of(row, nodes);
    write(nodes, destination(row, hop, std::ssize(nodes)), ascend);
  }

  // The same, to the end of `kept`, before the sets have been allocated.
  void keep(int64_t row, int64_t hop, std::span<int32_t> nodes, KeptSets& kept) {
    nodes = sample_of(row, nodes);
    const auto grow = [](auto& values, size_t size) {
      return &*values.insert(values.end(), size, 0);
    };
    const bool is_dense = is_bitmap(hop, std::ssize(nodes), num_nodes_);
    write(nodes,
          {is_dense ? nullptr : grow(kept.members, nodes.size()),
           is_dense ? grow(kept.bitmaps, words_) : nullptr},
          false);
  }

  // The kept sets of successive rows are adjacent in the result too.
  void fill(std::span<const int64_t> rows, const KeptSets& kept) {
    std::ranges::copy(kept.members, destination(rows[0], 0, 1).list);
    const int64_t hops = sets_.counts.shape[1];
    for (int64_t set = rows[0] * hops; !kept.bitmaps.empty(); ++set) {
      uint64_t* const bitmap =
          destination(set / hops, set % hops, sets_.counts.at<int64_t>()[set]).bitmap;
      if (bitmap) return void(std::ranges::copy(kept.bitmaps, bitmap));
    }
  }

  void fill(const Subgraph& subgraph, SubgraphSearch& search) {
    const int64_t hops = std::ssize(subgraph.levels),
                  longest_list = std::min(keep_, num_nodes_ / 32);
    for (const int64_t row :
         subgraph.rows) {  // They are too scattered for the hardware to foresee.
      const int32_t* const list = destination(row, 0, 1).list;
      for (int line = 0; line < 4; ++line) __builtin_prefetch(list + 16 * line, 1);
    }
    search.list(subgraph);
    for (int index = 0; index < std::ssize(subgraph.rows); ++index) {
      const int64_t row = subgraph.rows[index];
      const std::span<int32_t> all(search.members(index, 0).begin(),
                                   search.members(index, hops - 1).end());
      if (std::ssize(all) <= longest_list) {  // A row's lists are adjacent.
        std::ranges::copy(all, destination(row, 0, 1).list);
        continue;
      }
      for (int64_t hop = 0; hop < hops; ++hop) {
        if (const auto nodes = search.members(index, hop); !nodes.empty()) {
          fill(row, hop, nodes, true);
        }
      }
    }
  }

  // Its nodes ascend.
  template <int Words>
  void fill(const Frontier<Words>& frontier) {
    const int rows = static_cast<int>(frontier.rows.size());
    bool sampling = false, only_lists = true;
    for (int row = 0; row < rows; ++row) {
      const int64_t count = *sets_.counts.at<int64_t>(frontier.rows[row], frontier.hop);
      sampling |= count == keep_ && keep_ < num_nodes_;
      out_[row] = destination(frontier.rows[row], frontier.hop, count);
      only_lists &= !out_[row].bitmap;
      // The next hop's list follows, and rows are too scattered for the hardware to foresee it.
      if (out_[row].list) __builtin_prefetch(out_[row].list + count + 15, 1);
    }
    if (sampling) return fill_with_samples(frontier);
    if (is_dense(frontier, num_nodes_)) return fill_by_lines(frontier);
    if (only_lists) {
      return for_each_pair(frontier, [&](int row, int32_t node) { *out_[row].list++ = node; });
    }
    for (int row = 0; row < rows; ++row) {
      if (out_[row].bitmap) std::fill_n(out_[row].bitmap, words_, 0);
    }
    for_each_pair(frontier, [&](int row, int32_t node) { out_[row].add(node); });
  }

 private:
  std::span<int32_t> sample_of(int64_t row, std::span<int32_t> nodes) {
    if (std::ssize(nodes) <= keep_) return nodes;
    samples_.resize(std::max<size_t>(samples_.size(), 1));
    samples_[0].reset(random_stream(seed_, row, 0), keep_);
    samples_[0].add(nodes);
    return samples_[0].nodes();
  }

  Destination destination(int64_t row, int64_t hop, int64_t count) const {
    const int64_t start = *sets_.starts.at<int64_t>(row, hop);
    if (is_bitmap(hop, count, num_nodes_)) return {nullptr, sets_.bitmaps.at<uint64_t>(start)};
    return {sets_.members.at<int32_t>(start), nullptr};
  }

  void write(std::span<int32_t> nodes, Destination out, bool ascend) {
    if (out.bitmap) {
      std::fill_n(out.bitmap, words_, 0);
      for (const int32_t node : nodes) out.bitmap[node >> 6] |= uint64_t{1} << (node & 63);
    } else {
      if (!ascend) sorter_.sort(nodes.data(), std::ssize(nodes));
      std::ranges::copy(nodes, out.list);
    }
  }

  template <int Words>
  void fill_with_samples(const Frontier<Words>& frontier) {
    const size_t rows = frontier.rows.size();
    samples_.resize(std::max(samples_.size(), rows));
    for (size_t row = 0; row < rows; ++row) {
      samples_[row].reset(random_stream(seed_, frontier.rows[row], 0), keep_);
    }
    for_each_pair(frontier, [&](int row, int32_t node) { samples_[row].add(node); });
    for (size_t row = 0; row < rows; ++row) write(samples_[row].nodes(), out_[row], true);
  }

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
  int64_t num_nodes_, keep_, seed_, words_ = ceil_div<int64_t>(num_nodes_, 64);
  std::vector<Sample> samples_;
  NodeSorter sorter_;
  Destination out_[WideSearch::kTargets];
};

}  // namespace hopgt
