#include "cpu/hop_partition/hop_partition.h"

#include <atomic>
#include <numeric>
#include <optional>

#include "cpu/hop_partition/fill.h"
#include "cpu/hop_partition/order.h"
#include "cpu/pages.h"

namespace hopgt {
namespace {

constexpr int64_t kMaxTrailNodes = 1 << 24;  // About 200 MB.

// One thread's searches. A word of 64 targets is best while they reach different nodes, and a whole
// vector once they overlap, so it widens when it sees overlap.
class alignas(64) Searcher {
 public:
  // Calls visit(frontier) for one task of `trail`. Narrow frontiers are always ordered.
  void run(const InEdges& graph, const View& targets, const Trail& trail, int64_t task,
           int64_t num_hops, bool ordered, auto visit) {
    const int64_t* ids = targets.at<int64_t>();
    auto rows = std::span(trail.rows).subspan(task * trail.task_rows);
    rows = rows.first(std::min<size_t>(rows.size(), trail.task_rows));
    while (!rows.empty() && !(overlapping_ && rows.size() > 64)) {
      if (!narrow_) narrow_.emplace(graph);
      const size_t count = std::min<size_t>(64, rows.size());
      narrow_->run(ids, rows.first(count), num_hops, true, [&](const auto& frontier) {
        overlapping_ |= is_dense(frontier, graph.num_rows());
        visit(frontier);
      });
      rows = rows.subspan(count);
    }
    if (rows.empty()) return;
    if (!wide_) wide_.emplace(graph);
    overlapping_ = false;
    wide_->run(ids, rows, num_hops, ordered, [&](const auto& frontier) {
      overlapping_ |= frontier.is_large;
      visit(frontier);
    });
  }

 private:
  std::optional<Search<1>> narrow_;
  std::optional<WideSearch> wide_;
  bool overlapping_ = false;
};

template <int Words>
void count_members(const Frontier<Words>& frontier, int64_t num_nodes, int64_t keep,
                   const View& counts) {
  int32_t sizes[64 * Words] = {};
  if (is_dense(frontier, num_nodes)) {
    for_each_line(frontier, num_nodes, [&](int row, int64_t, const uint64_t* words, int count) {
      for (int i = 0; i < count; ++i) sizes[row] += std::popcount(words[i]);
    });
  } else {
    count_pairs(frontier, sizes);
  }
  for (size_t row = 0; row < frontier.rows.size(); ++row) {
    *counts.at<int64_t>(frontier.rows[row], frontier.hop) = std::min<int64_t>(sizes[row], keep);
  }
}

void record(const Frontier<1>& frontier, const Trail& trail, Trail::Task& task) {
  const int64_t size = std::ssize(frontier.nodes);
  task.steps.push_back(
      {frontier.rows.data() - trail.rows.data(), std::ssize(frontier.rows), frontier.hop, size});
  task.nodes.insert(task.nodes.end(), frontier.nodes.begin(), frontier.nodes.end());
  task.reached_by.resize(task.nodes.size());
  uint64_t* out = task.reached_by.data() + task.nodes.size() - size;
  for (const int32_t node : frontier.nodes) *out++ = frontier.reached_by[node][0];
}

}  // namespace

std::unique_ptr<Trail> count_hops(InEdges graph, View targets, int64_t keep, View counts,
                                  int threads) {
  const int64_t rows = targets.shape[0], num_nodes = graph.num_rows();
  auto trail = std::make_unique<Trail>();
  trail->rows = rows_by_locality(graph, targets);
  trail->task_rows =
      std::clamp<int64_t>(64 * ceil_div<int64_t>(rows, 64 * threads), 64, WideSearch::kTargets);
  trail->tasks.resize(ceil_div(rows, trail->task_rows));
  std::vector<Searcher> searchers(threads);
  std::atomic<int64_t> recorded = 0;
  parallel_for(std::ssize(trail->tasks), threads, [&](int64_t index, int thread) {
    Trail::Task task;
    const auto visit = [&]<int Words>(const Frontier<Words>& frontier) {
      count_members(frontier, num_nodes, keep, counts);
      if constexpr (Words == 1) {
        const int64_t size = recorded + std::ssize(task.nodes) + std::ssize(frontier.nodes);
        if (task.complete && size < kMaxTrailNodes && !is_dense(frontier, num_nodes))
          return record(frontier, *trail, task);
      }
      task = {};
      task.complete = false;
    };
    searchers[thread].run(graph, targets, *trail, index, counts.shape[1] - 1, false, visit);
    recorded += task.nodes.capacity();
    trail->tasks[index] = std::move(task);
  });
  return trail;
}

void fill_hops(InEdges graph, View targets, const Trail& trail, int64_t keep, int64_t seed,
               Sets sets, int threads) {
  std::vector<Searcher> searchers(threads);
  prefer_huge_pages<int32_t>(sets.members);
  prefer_huge_pages<uint64_t>(sets.bitmaps);
  std::vector<Filler> fillers(threads, Filler(sets, graph.num_rows(), keep, seed));
  parallel_for(std::ssize(trail.tasks), threads, [&](int64_t index, int thread) {
    const auto fill = [&](const auto& frontier) { fillers[thread].fill(frontier); };
    const Trail::Task& task = trail.tasks[index];
    if (!task.complete)
      return searchers[thread].run(graph, targets, trail, index, sets.counts.shape[1] - 1, true,
                                   fill);
    int64_t done = 0;
    for (const Trail::Step& step : task.steps) {
      fill(PackedFrontier{std::span(trail.rows).subspan(step.first, step.rows), step.hop,
                          std::span(task.nodes).subspan(done, step.size),
                          task.reached_by.data() + done});
      done += step.size;
    }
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
