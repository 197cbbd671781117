// Picks a route for each group of targets, and runs the passes that count and fill the sets.
// docs/hop-partition.md describes the routes.
#include "cpu/searches/hop_partition/hop_partition.h"

#include <atomic>
#include <optional>

#include "cpu/pages.h"
#include "cpu/route_log.h"
#include "cpu/searches/hop_partition/fill.h"
#include "cpu/searches/hop_partition/first_hop.h"
#include "cpu/searches/hop_partition/lone_search.h"
#include "cpu/searches/hop_partition/order.h"

namespace hopgt {
namespace {

constexpr int64_t kMostKeptBytes = 200'000'000;
constexpr int64_t kFewTargets = 4, kUnlimited = INT64_MAX / 2;

// A lone search that follows more edges than this costs more than its share of a joint one.
int64_t edges_per_row(const InEdges& graph) { return graph.num_rows() / 8; }

// One thread's searches. A word of 64 targets is best while they reach different nodes, and a whole
// vector once they overlap, so it widens when it sees overlap.
class alignas(64) Searcher {
 public:
  // Calls visit(frontier) for one task of `trail`. `ordered` asks for ascending nodes.
  void run(const InEdges& graph, const View& targets, const Trail& trail, int64_t task,
           int64_t num_hops, bool ordered, auto visit) {
    const int64_t* ids = targets.at<int64_t>();
    std::span<const int64_t> rows = trail.rows_of(task);
    while (!rows.empty() && !(overlapping_ && rows.size() > 64)) {
      if (!narrow_) narrow_.emplace(graph);
      const size_t count = std::min<size_t>(64, rows.size());
      narrow_->run(ids, rows.first(count), num_hops, ordered, [&](const auto& frontier) {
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

  bool saw_overlap() const { return overlapping_; }
  LoneSearch& alone(const InEdges& graph) { return alone_ ? *alone_ : alone_.emplace(graph); }
  SubgraphSearch& local(const InEdges& graph) { return local_ ? *local_ : local_.emplace(graph); }

 private:
  std::optional<LoneSearch> alone_;
  std::optional<SubgraphSearch> local_;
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

// Whether to search the targets one at a time. Searching them together only pays if they reach the
// same nodes at the same hop: if they reach much of the graph, or if paths cross, as on a grid.
bool share_little(const InEdges& graph, const View& targets, int64_t num_hops, Searcher& searcher) {
  constexpr int kProbes = 16;
  const int64_t rows = targets.shape[0], num_nodes = graph.num_rows();
  if (num_nodes <= 256 && rows > kFewTargets) return false;
  if (num_hops <= 1 || rows * 4 < num_nodes || rows <= kFewTargets) return true;
  int64_t budget = kProbes * edges_per_row(graph), found = 0;
  for (int probe = 0; probe < kProbes && budget >= 0; ++probe) {
    searcher.alone(graph).run(
        *targets.at<int64_t>((2 * probe + 1) * rows / (2 * kProbes)), num_hops, budget,
        [&](int64_t hop, std::span<int32_t> nodes) { found += hop ? std::ssize(nodes) : 0; });
  }
  return budget >= 0 && 4 * (kProbes * edges_per_row(graph) - budget) <= 5 * found;
}

// Gives up when the rows turn out to reach too much. It keeps the sets if they fit in `room` bytes.
bool count_alone(const HopSearch& search, std::span<const int64_t> rows, LoneSearch& alone,
                 Filler& filler, int64_t room, KeptSets& kept) {
  bool keeps = search.num_hops > 1;
  const InEdges graph = search.graph.edges();
  const int64_t allowance = edges_per_row(graph);
  int64_t budget = search.targets.shape[0] <= kFewTargets ? kUnlimited : 8 * allowance;
  for (const int64_t row : rows) {
    int64_t* const counts = search.counts.at<int64_t>(row);
    const int64_t target = *search.targets.at<int64_t>(row);
    if (search.num_hops == 1) {
      if (const FirstHop sources(graph, target); sources.fits(search.keep)) {
        counts[0] = 1, counts[1] = sources.size();
        continue;
      }
    }
    alone.run(target, search.num_hops, budget += allowance,
              [&](int64_t hop, std::span<int32_t> nodes) {
                counts[hop] = std::min<int64_t>(nodes.size(), search.keep);
                if (keeps &= kept.nbytes() + 4 * counts[hop] < room)
                  filler.keep(row, hop, nodes, kept);
              });
    if (!keeps || budget < 0) kept = {};
    if (budget < 0) return false;
    if (keeps && row == rows[0]) {  // The other rows are likely to be alike.
      const size_t times = std::min<size_t>(rows.size() * 5 / 4, room / (kept.nbytes() + 1));
      kept.members.reserve(times * kept.members.size()),
          kept.bitmaps.reserve(times * kept.bitmaps.size());
    }
  }
  return true;
}

// Gives false if some 64 rows reach too much.
bool cut_subgraphs(const HopSearch& search, std::span<const int64_t> rows, SubgraphSearch& local,
                   std::vector<Subgraph>& subgraphs) {
  subgraphs.resize(ceil_div<size_t>(rows.size(), Subgraph::kTargets));
  for (Subgraph& subgraph : subgraphs) {
    const size_t count = std::min<size_t>(Subgraph::kTargets, rows.size());
    if (!local.cut_out(search.targets.at<int64_t>(), rows.first(count), search.num_hops,
                       subgraph)) {
      return false;
    }
    rows = rows.subspan(count);
  }
  return true;
}

std::vector<Filler> fillers_for(const HopSearch& search, View members, View bitmaps, int threads) {
  std::vector<Filler> fillers;
  fillers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) {
    fillers.emplace_back(Sets{search.counts, search.starts, members, bitmaps},
                         search.graph.edges().num_rows(), search.keep, search.seed);
  }
  return fillers;
}

// `Layout.of` in hopgt/sets.py: writes `starts`, and gives the numbers of members and of bitmaps.
std::pair<int64_t, int64_t> lay_out(const View& counts, const View& starts, int64_t num_nodes) {
  const int64_t *count = counts.at<int64_t>(), rows = counts.shape[0], hops = counts.shape[1];
  int64_t *start = starts.at<int64_t>(), members = 0, bitmaps = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t hop = 0; hop < hops; ++hop, ++count) {
      const bool dense = is_bitmap(hop, *count, num_nodes);
      *start++ = dense ? bitmaps : members;
      members += dense ? 0 : *count;
      bitmaps += dense;
    }
  }
  return {members, bitmaps};
}

}  // namespace

std::unique_ptr<HopSearch> prepare_hops(View edge_index, int64_t num_nodes, View targets,
                                        int64_t num_hops, int64_t keep, int64_t seed, bool with_ids,
                                        int threads) {
  return std::make_unique<HopSearch>(
      HopSearch{HopGraph(edge_index, num_nodes, targets, num_hops, with_ids, threads),
                num_hops,
                keep,
                seed,
                {},
                {},
                {},
                {}});
}

std::pair<int64_t, int64_t> count_hops(HopSearch& search, View targets, View counts, View starts,
                                       int threads) {
  search.targets = targets, search.counts = counts, search.starts = starts;
  const InEdges graph = search.graph.edges();
  const int64_t rows = targets.shape[0], num_nodes = graph.num_rows();
  prefer_huge_pages<int64_t>(counts);
  prefer_huge_pages<int64_t>(starts);
  constexpr int64_t kRun = 1 << 16;
  parallel_for(ceil_div(counts.numel(), kRun), threads, [&](int64_t run, int) {
    std::fill_n(counts.at<int64_t>() + run * kRun, std::min(kRun, counts.numel() - run * kRun), 0);
  });
  Trail& trail = search.trail = {};
  trail.task_rows =
      std::clamp<int64_t>(64 * ceil_div<int64_t>(rows, 64 * threads), 64, WideSearch::kTargets);
  trail.tasks.resize(ceil_div(rows, trail.task_rows));
  std::vector<Searcher> searchers(threads);
  const bool tries_alone = share_little(graph, targets, search.num_hops, searchers[0]);
  trail.rows = tries_alone ? rows_in_order(rows) : rows_by_locality(graph, targets, threads);
  std::vector<Filler> fillers = fillers_for(search, {}, {}, threads);
  std::atomic<int64_t> kept_bytes = 0;
  parallel_for(std::ssize(trail.tasks), threads, [&](int64_t index, int thread) {
    Searcher& searcher = searchers[thread];
    Trail::Task& task = trail.tasks[index];
    const std::span<const int64_t> own = trail.rows_of(index);
    const bool tries_subgraphs = !tries_alone && !searcher.saw_overlap();
    std::vector<Subgraph> subgraphs;
    if (tries_alone && count_alone(search, own, searcher.alone(graph), fillers[thread],
                                   (kMostKeptBytes - kept_bytes) / threads, task.kept)) {
      log_route("alone");
      kept_bytes += task.kept.nbytes();
      task.route = Trail::Route::kAlone;
    } else if (tries_subgraphs && cut_subgraphs(search, own, searcher.local(graph), subgraphs)) {
      log_route("subgraphs");
      task.route = Trail::Route::kInSubgraphs;
      int64_t nbytes = 0;
      for (const Subgraph& subgraph : subgraphs) {
        searcher.local(graph).count(subgraph, search.keep, counts);
        nbytes += subgraph.nbytes();
      }
      if ((kept_bytes += nbytes) <= kMostKeptBytes) task.subgraphs = std::move(subgraphs);
    } else {
      log_route("together");
      searcher.run(graph, targets, trail, index, search.num_hops, false, [&](const auto& frontier) {
        count_members(frontier, num_nodes, search.keep, counts);
      });
    }
  });
  return lay_out(counts, starts, num_nodes);
}

void fill_hops(const HopSearch& search, View members, View bitmaps, int threads) {
  const InEdges graph = search.graph.edges();
  const Trail& trail = search.trail;
  prefer_huge_pages<int32_t>(members);
  prefer_huge_pages<uint64_t>(bitmaps);
  threads = static_cast<int>(std::min<int64_t>(threads, std::ssize(trail.tasks)));
  std::vector<Searcher> searchers(threads);
  std::vector<Filler> fillers = fillers_for(search, members, bitmaps, threads);
  parallel_for(std::ssize(trail.tasks), threads, [&](int64_t index, int thread) {
    Filler& filler = fillers[thread];
    Searcher& searcher = searchers[thread];
    const Trail::Task& task = trail.tasks[index];
    if (!task.kept.members.empty()) {
      filler.fill(trail.rows_of(index), task.kept);
    } else if (task.route == Trail::Route::kAlone) {
      for (const int64_t row : trail.rows_of(index)) {
        const int64_t target = *search.targets.at<int64_t>(row);
        if (search.num_hops == 1) {
          if (const FirstHop sources(graph, target); sources.fits(search.keep)) {
            int32_t* const list = members.at<int32_t>(*search.starts.at<int64_t>(row));
            list[0] = static_cast<int32_t>(target);
            sources.write(list + 1);
            continue;
          }
        }
        int64_t budget = kUnlimited;
        searcher.alone(graph).run(
            target, search.num_hops, budget,
            [&](int64_t hop, std::span<int32_t> nodes) { filler.fill(row, hop, nodes, false); });
      }
    } else if (task.route == Trail::Route::kInSubgraphs) {
      std::vector<Subgraph> again;
      SubgraphSearch& local = searcher.local(graph);
      if (task.subgraphs.empty()) cut_subgraphs(search, trail.rows_of(index), local, again);
      for (const Subgraph& subgraph : task.subgraphs.empty() ? again : task.subgraphs) {
        filler.fill(subgraph, local);
      }
    } else {
      searcher.run(graph, search.targets, trail, index, search.num_hops, true,
                   [&](const auto& frontier) { filler.fill(frontier); });
    }
  });
}

}  // namespace hopgt
