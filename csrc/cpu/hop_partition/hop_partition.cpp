#include "cpu/hop_partition/hop_partition.h"

#include <limits>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/hop_partition/frontier.h"
#include "random.h"

namespace hopgt {
namespace {

constexpr int kWideWords = simd::kLanes<uint64_t>;
constexpr int kMaxRows = Search<kWideWords>::kTargets;

// Visits every frontier of every target. A word of 64 targets is best while they reach different
// nodes, and a whole vector once they overlap, so each thread widens when it sees overlap.
template <class Visit>
void search_all(const InEdges& graph, const View& targets, int64_t num_hops, bool ordered,
                int threads, Visit visit) {
  struct alignas(64) Worker {
    std::optional<Search<1>> narrow;
    std::optional<Search<kWideWords>> wide;
    bool overlapping = false;
  };
  const int64_t rows = targets.shape[0], num_nodes = graph.num_rows();
  const int64_t* ids = targets.at<int64_t>();
  const int64_t task_rows =
      std::clamp<int64_t>(64 * ceil_div<int64_t>(rows, 64 * threads), 64, kMaxRows);
  std::vector<Worker> workers(threads);
  parallel_for(ceil_div(rows, task_rows), threads, [&](int64_t task, int thread) {
    Worker& worker = workers[thread];
    const int64_t end = std::min(rows, (task + 1) * task_rows);
    for (int64_t row = task * task_rows; row < end; row += 64) {
      if (worker.overlapping && end - row > 64) {
        if (!worker.wide) worker.wide.emplace(graph);
        worker.overlapping = false;
        worker.wide->run(ids, row, end - row, num_hops, ordered, [&](const auto& frontier) {
          worker.overlapping |= frontier.is_large;
          visit(frontier, thread);
        });
        return;
      }
      if (!worker.narrow) worker.narrow.emplace(graph);
      const int64_t count = std::min<int64_t>(64, end - row);
      worker.narrow->run(ids, row, count, num_hops, ordered, [&](const auto& frontier) {
        worker.overlapping |= is_dense(frontier, num_nodes);
        visit(frontier, thread);
      });
    }
  });
}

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

template <int Words>
void fill_sets(const Frontier<Words>& frontier, const Sets& sets, int64_t num_nodes, int64_t keep,
               int64_t seed, std::vector<Sample>& samples) {
  Destination out[64 * Words];
  bool sampling = false, only_lists = true;
  for (int row = 0; row < frontier.rows; ++row) {
    const int64_t count = *sets.counts.at<int64_t>(frontier.first_row + row, frontier.hop);
    const int64_t start = *sets.starts.at<int64_t>(frontier.first_row + row, frontier.hop);
    sampling |= count == keep && keep < num_nodes;
    if (is_bitmap(frontier.hop, count, num_nodes)) {
      out[row] = {nullptr, sets.bitmaps.at<uint64_t>(start)};
      only_lists = false;
    } else {
      out[row] = {sets.members.at<int32_t>(start), nullptr};
    }
  }
  const bool dense = is_dense(frontier, num_nodes);
  if (!only_lists && (sampling || !dense)) {
    for (int row = 0; row < frontier.rows; ++row) {
      if (out[row].bitmap) std::fill_n(out[row].bitmap, sets.bitmaps.shape[1], 0);
    }
  }

  if (sampling) {
    samples.resize(std::max<size_t>(samples.size(), frontier.rows));
    for (int row = 0; row < frontier.rows; ++row) {
      samples[row].reset(random_stream(seed, frontier.first_row + row, 0), keep);
    }
    for_each_pair(frontier, [&](int row, int32_t node) { samples[row].add(node); });
    for (int row = 0; row < frontier.rows; ++row) samples[row].write(out[row]);
  } else if (dense) {
    for_each_line(frontier, num_nodes,
                  [&](int row, int64_t first, const uint64_t* words, int count) {
                    if (out[row].bitmap) {
                      for (int i = 0; i < count; ++i) out[row].bitmap[first + i] = words[i];
                      return;
                    }
                    int32_t* list = out[row].list;
                    for (int i = 0; i < count; ++i) {
                      for_each_node(first + i, words[i], [&](int32_t node) { *list++ = node; });
                    }
                    out[row].list = list;
                  });
  } else if (only_lists) {
    for_each_pair(frontier, [&](int row, int32_t node) { *out[row].list++ = node; });
  } else {
    for_each_pair(frontier, [&](int row, int32_t node) { out[row].add(node); });
  }
}

}  // namespace

void count_hops(InEdges graph, View targets, int64_t keep, View counts, int threads) {
  const int64_t num_nodes = graph.num_rows();
  const auto count = [&]<int Words>(const Frontier<Words>& frontier, int) {
    int32_t sizes[64 * Words] = {};
    if (is_dense(frontier, num_nodes)) {
      for_each_line(frontier, num_nodes, [&](int row, int64_t, const uint64_t* words, int count) {
        for (int i = 0; i < count; ++i) sizes[row] += std::popcount(words[i]);
      });
    } else {
      for_each_pair(frontier, [&](int row, int32_t) { ++sizes[row]; });
    }
    for (int row = 0; row < frontier.rows; ++row) {
      *counts.at<int64_t>(frontier.first_row + row, frontier.hop) =
          std::min<int64_t>(sizes[row], keep);
    }
  };
  search_all(graph, targets, counts.shape[1] - 1, false, threads, count);
}

void fill_hops(InEdges graph, View targets, int64_t keep, int64_t seed, Sets sets, int threads) {
  std::vector<std::vector<Sample>> samples(threads);
  search_all(graph, targets, sets.counts.shape[1] - 1, true, threads,
             [&](const auto& frontier, int thread) {
               fill_sets(frontier, sets, graph.num_rows(), keep, seed, samples[thread]);
             });
}

void fill_relations(InEdges graph, View edge_type, View targets, Sets sets, View relations,
                    int threads) {
  constexpr int64_t kTaskRows = 1024;
  const int64_t rows = targets.shape[0];
  std::vector<int64_t> task_starts(ceil_div(rows, kTaskRows) + 1);
  for (int64_t row = 0; row < rows; ++row) {
    task_starts[row / kTaskRows + 1] += *sets.counts.at<int64_t>(row, 1);
  }
  std::partial_sum(task_starts.begin(), task_starts.end(), task_starts.begin());
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task, int) {
    int64_t* smallest = relations.at<int64_t>(task_starts[task]);
    for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      const int64_t count = *sets.counts.at<int64_t>(row, 1);
      const int32_t* members = sets.members.at<int32_t>(*sets.starts.at<int64_t>(row, 1));
      const int64_t* edges = graph.starts.at<int64_t>(*targets.at<int64_t>(row));
      std::fill_n(smallest, count, std::numeric_limits<int64_t>::max());
      for (int64_t edge = edges[0]; edge < edges[1]; ++edge) {
        const int32_t source = *graph.sources.at<int32_t>(edge);
        const int64_t index = std::lower_bound(members, members + count, source) - members;
        if (index == count || members[index] != source) continue;
        const int64_t type = *edge_type.at<int64_t>(*graph.edge_ids.at<int64_t>(edge));
        smallest[index] = std::min(smallest[index], type);
      }
      smallest += count;
    }
  });
}

}  // namespace hopgt
