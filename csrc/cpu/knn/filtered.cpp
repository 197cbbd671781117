// The route for dense features: blocks of estimates, from which each query keeps a shortlist.
#include <mutex>

#include "cpu/knn/routes.h"
#include "cpu/knn/shortlists.h"
#include "cpu/parallel.h"

namespace hopgt::knn {
namespace {

constexpr int64_t kLargestBlock = 1024;

struct Range {
  int64_t begin, end;
};

// The points of a block stay in the L2 cache while the queries pass over them.
int64_t block_size(const Problem& problem) {
  return std::clamp<int64_t>(round_up((1 << 17) / (problem.width + 1), 64), 64, kLargestBlock);
}

Range block_at(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min(total, (index + 1) * size)};
}

// The places of the estimates that are within `threshold`, or within their own of `thresholds`.
template <bool Mutual>
int find_hits(const float* estimates, int size, float threshold, const float* thresholds,
              int32_t* hits) {
  int count = 0;
  Ints places = simd::iota<Ints>();
#pragma GCC unroll 2
  for (int i = 0; i < size; i += kFloats, places += kFloats) {
    Floats limit = splat<Floats>(threshold);
    if constexpr (Mutual) limit = simd::max(limit, load<Floats>(thresholds + i));
    count += store_chosen(hits + count, places, at_most(load<Floats>(estimates + i), limit));
  }
  return count;
}

struct Filter {
  const Graph& graph;
  const Quantized &points, &queries;

  // Offers a block of points to a block of queries, whose lists start at the query `first`. If
  // `Mutual`, the two blocks are distinct parts of one set, and each is offered to the other.
  template <bool Mutual>
  void compare(Range rows, Range columns, Shortlists& lists, int64_t first,
               Nearest& scratch) const {
    constexpr int kStride = kLargestBlock + kFloats;
    alignas(64) float strip[kTileRows * kStride];
    alignas(64) int32_t hits[kStride];
    const int size = static_cast<int>(round_up(columns.end - columns.begin, kTileColumns));
    const float* const column_thresholds = Mutual ? lists.thresholds() + columns.begin : nullptr;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (row % kTileRows == 0) {
        queries.estimate(row, points, columns.begin, columns.begin + size, strip, kStride);
      }
      float* const estimates = strip + row % kTileRows * kStride;
      const int64_t list = row - first, skipped = graph.skipped(row) - columns.begin;
      if (skipped >= 0 && skipped < size) estimates[skipped] = kInfinity<float>;
      const float& threshold = lists.thresholds()[list];
      const auto find = [&] {
        return find_hits<Mutual>(estimates, size, threshold, column_thresholds, hits);
      };
      // Most points pass at the start, and later if their order brings them ever closer.
      int count = threshold == std::numeric_limits<float>::max() ? INT32_MAX : find();
      if (count > lists.capacity(list)) {
        lists.tighten(list, estimates, size);
        count = find();
      }
      for (int i = 0; i < count; ++i) {
        const int64_t column = columns.begin + hits[i];
        lists.offer(list, static_cast<int32_t>(column), estimates[hits[i]], scratch);
        if (Mutual) lists.offer(column, static_cast<int32_t>(row), estimates[hits[i]], scratch);
      }
    }
  }

  void search_all_blocks(Team team) const {
    const int64_t block = block_size(graph.problem);
    const int64_t share = ceil_div<int64_t>(graph.queries, team.size());
    const int64_t most_rows = graph.points <= block ? 64 : 256;
    const int64_t task_rows = round_up(ceil_div(share, ceil_div(share, most_rows)), kTileRows);
    parallel_for(ceil_div(graph.queries, task_rows), team.size(), [&](int64_t task, int thread) {
      const Range rows = block_at(task, task_rows, graph.queries);
      Shortlists lists(graph, queries, rows.begin, rows.end - rows.begin);
      for (int64_t index = 0; index * block < graph.points; ++index) {
        if (index > 0) check_interrupt();
        compare<false>(rows, block_at(index, block, graph.points), lists, rows.begin, team[thread]);
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        lists.finish(row - rows.begin, team[thread]);
      }
    });
  }

  // A self-search computes each pair of blocks once.
  void search_half_the_blocks(Team team) const {
    const int64_t block = block_size(graph.problem), blocks = ceil_div(graph.points, block);
    const auto range = [&](int64_t index) { return block_at(index, block, graph.points); };
    Shortlists lists(graph, queries, 0, graph.queries);
    parallel_for(blocks, team.size(), [&](int64_t index, int thread) {
      compare<false>(range(index), range(index), lists, 0, team[thread]);
    });
    // Round r pairs block a with a ^ r. A round's pairs are disjoint, so threads seldom wait.
    std::vector<std::mutex> locks(blocks);
    const int64_t rounds = std::bit_ceil<uint64_t>(blocks);
    parallel_for(rounds * blocks, team.size(), [&](int64_t task, int thread) {
      const int64_t a = task % blocks, b = a ^ (task / blocks);
      if (b <= a || b >= blocks) return;
      const std::scoped_lock lock(locks[a], locks[b]);
      compare<true>(range(a), range(b), lists, 0, team[thread]);
    });
    parallel_for(ceil_div<int64_t>(graph.queries, 64), team.size(), [&](int64_t task, int thread) {
      const Range rows = block_at(task, 64, graph.queries);
      for (int64_t row = rows.begin; row < rows.end; ++row) lists.finish(row, team[thread]);
    });
  }
};

}  // namespace

void search_filtered(const Graph& graph, Team team) {
  const int threads = static_cast<int>(team.size());
  const std::vector<double> centre = typical_point(graph);
  const Quantized points(graph, Side::kPoints, centre, threads);
  if (!graph.problem.is_self) {
    const Quantized queries(graph, Side::kQueries, centre, threads);
    Filter{graph, points, queries}.search_all_blocks(team);
  } else if (graph.points >= 3 * threads * block_size(graph.problem)) {
    Filter{graph, points, points}.search_half_the_blocks(team);
  } else {
    Filter{graph, points, points}.search_all_blocks(team);
  }
}

}  // namespace hopgt::knn
