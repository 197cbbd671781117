// Picks a route for each graph of a batch, and divides the graphs among the threads.
#include "cpu/searches/knn/knn.h"

#include <atomic>

#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/route_log.h"
#include "cpu/searches/knn/half_precision.h"
#include "cpu/searches/knn/routes.h"
#include "cpu/searches/knn/runs.h"

namespace hopgt::knn {
namespace {

// Measures every pair. Threads share the points, since the queries may be few.
void search_directly(const Graph& graph, Team team) {
  const int64_t part = ceil_div<int64_t>(1 << 18, graph.problem.width + 8);
  const int64_t parts = ceil_div(graph.points, part);
  team = team.first(std::min<int64_t>(team.size(), parts));
  for (int64_t query = 0; query < graph.queries; ++query) {
    if (graph.count(query) == 0) continue;
    for (Nearest& nearest : team) nearest.reset(graph.count(query));
    if (parts == 1) {
      if (query % 64 == 63) check_interrupt();
      graph.scan(query, 0, graph.points, team[0]);
    } else {
      parallel_for(parts, team.size(), [&](int64_t task, int thread) {
        graph.scan(query, task * part, std::min(graph.points, (task + 1) * part), team[thread]);
      });
      team[0].trim();
    }
    for (Nearest& other : team.subspan(1)) {
      for (const Neighbor& point : other.trim()) team[0].offer(point);
    }
    graph.write(query, team[0]);
  }
}

bool has_few_queries(const Problem& problem, Segment segment) {
  return suits_few_queries(problem, segment) &&
         !suits_few_points(problem, segment, problem.most_neighbors(segment));
}

bool try_few_queries(const Problem& problem, Segment segment, Team team) {
  if (!has_few_queries(problem, segment) || !search_few_queries(problem, segment, team))
    return false;
  log_route("few queries");
  return true;
}

void search_graph(const Problem& problem, Segment segment, Team team) {
  if (segment.points() == 0 || try_few_queries(problem, segment, team)) return;
  const Graph graph(problem, segment, team.size());
  if (!suits_tree_at_any_size(graph) &&
      suits_few_points(problem, segment, graph.most_neighbors()) &&
      search_few_points(graph, team)) {
    log_route("few points");
  } else if (problem.can_filter() && try_search_tree(graph, team)) {
    log_route("tree");
  } else if (graph.points <= 24 || graph.queries <= 3 || !problem.can_filter()) {
    log_route("direct");
    search_directly(graph, team);
  } else {
    search_filtered(graph, team);
  }
}

// Infinite or NaN if a feature is.
template <class Real>
double magnitude_of(const View& rows, int threads) {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  std::atomic<Bits> of_all = 0;
  for_each_run<Real>(rows, threads, [&](const Real* values, int64_t, int64_t size) {
    Bits highest = 0;  // Without the sign, floats are in the order of their bits.
    for (int64_t i = 0; i < size; ++i) {
      highest =
          std::max(highest, std::bit_cast<Bits>(values[i]) & std::numeric_limits<Bits>::max());
    }
    for (Bits known = of_all; known < highest && !of_all.compare_exchange_weak(known, highest);) {
    }
  });
  return std::bit_cast<Real>(of_all.load());
}

// Roughly, in cycles.
double cost(const Problem& problem, Segment segment) {
  const double points = segment.points(), queries = segment.queries();
  return queries * 500 + (queries + 64) * points * (problem.width + 16) / 64;
}

}  // namespace

bool search(Problem problem, int threads) {
  constexpr double kSmallestTask = 50e3;  // Waking a thread takes about as long.
  prefer_huge_pages<int64_t>(problem.out_queries);
  prefer_huge_pages<int64_t>(problem.out_neighbors);
  const int64_t graphs = problem.segments.shape[0];
  double total = 0;
  for (int64_t graph = 0; graph < graphs; ++graph) total += cost(problem, problem.segment(graph));
  threads = static_cast<int>(std::clamp<double>(total / kSmallestTask, 1, threads));
  std::vector<Nearest> scratch(threads);
  const Team team(scratch);
  const Widened queries(problem.y.values, threads);
  problem.y.values = queries.view();
  const bool is_measured = !std::isnan(problem.magnitude);
  if (!is_measured) {
    // Few queries need just one pass over the points, so another would double their time.
    const Segment all = {0, problem.x.values.shape[0], 0, problem.y.values.shape[0]};
    if (graphs == 1 && problem.segment(0).points() == all.points() &&
        try_few_queries(problem, all, team)) {
      return true;
    }
  }
  const Widened points(problem.is_self ? queries.view() : problem.x.values, threads);
  problem.x.values = points.view();
  if (!is_measured) {
    const auto measure =
        problem.x.values.dtype == DType::kFloat32 ? magnitude_of<float> : magnitude_of<double>;
    const double of_x = measure(problem.x.values, threads);
    const double of_y = problem.is_self ? of_x : measure(problem.y.values, threads);
    if (!std::isfinite(of_x) || !std::isfinite(of_y)) return false;
    problem.magnitude = std::max(of_x, of_y);
  }
  if (try_search_sparse(problem, team)) return log_route("sparse"), true;
  if (graphs == 1) return search_graph(problem, problem.segment(0), team), true;

  // All threads work on a graph that would unbalance them. The others go to one thread, in runs.
  const auto is_large = [&](Segment segment) {
    return cost(problem, segment) > std::max(total / (4 * threads), 2 * kSmallestTask);
  };
  std::vector<int64_t> run_starts(1);
  double run_cost = 0;
  for (int64_t graph = 0; graph < graphs; ++graph) {
    const Segment segment = problem.segment(graph);
    if (is_large(segment)) {
      search_graph(problem, segment, team);
    } else {
      run_cost += cost(problem, segment);
    }
    if (run_cost >= std::clamp(total / (32 * threads), kSmallestTask, 1e7) || graph + 1 == graphs) {
      run_starts.push_back(graph + 1);
      run_cost = 0;
    }
  }
  parallel_for(run_starts.size() - 1, threads, [&](int64_t run, int thread) {
    for (int64_t graph = run_starts[run]; graph < run_starts[run + 1]; ++graph) {
      const Segment segment = problem.segment(graph);
      if (!is_large(segment)) search_graph(problem, segment, team.subspan(thread, 1));
    }
  });
  return true;
}

}  // namespace hopgt::knn
