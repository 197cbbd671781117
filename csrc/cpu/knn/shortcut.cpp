// `plan_search` of hopgt/ops/knn_inputs.py, for sorted batches and one k.
#include <algorithm>
#include <span>
#include <vector>

#include "cpu/knn/knn.h"
#include "cpu/pages.h"

namespace hopgt::knn {
namespace {

// Calls visit(segment) for each graph that has queries. Gives false unless the batches are sorted.
bool for_each_graph(const View& batch_x, const View& batch_y, auto visit) {
  const std::span<const int64_t> x(batch_x.at<int64_t>(), batch_x.shape[0]);
  const std::span<const int64_t> y(batch_y.at<int64_t>(), batch_y.shape[0]);
  const auto is_valid = [](std::span<const int64_t> batch) {
    int64_t descents = !batch.empty() && batch[0] < 0;
    for (size_t row = 1; row < batch.size(); ++row) descents += batch[row] < batch[row - 1];
    return descents == 0;
  };
  if (!is_valid(x) || !is_valid(y)) return false;
  for (Segment graph = {}; graph.y_end < std::ssize(y);) {
    const int64_t number = y[graph.y_begin = graph.y_end++];
    while (graph.y_end < std::ssize(y) && y[graph.y_end] == number) ++graph.y_end;
    while (graph.x_end < std::ssize(x) && x[graph.x_end] < number) ++graph.x_end;
    graph.x_begin = graph.x_end;
    while (graph.x_end < std::ssize(x) && x[graph.x_end] == number) ++graph.x_end;
    visit(graph);
  }
  return true;
}

int64_t neighbors(Segment graph, int64_t k, bool skip_self) {
  return std::clamp<int64_t>(graph.points() - skip_self, 0, k);
}

View vector_of(int64_t* values, int64_t size) { return {values, DType::kInt64, 1, {size}, {1}}; }

}  // namespace

int64_t count_edges(View batch_x, View batch_y, int64_t k, bool skip_self) {
  int64_t edges = 0;
  const auto add = [&](Segment graph) {
    edges += graph.queries() * neighbors(graph, k, skip_self);
  };
  return for_each_graph(batch_x, batch_y, add) ? edges : -1;
}

bool search_sorted(View x, View y, View batch_x, View batch_y, int64_t k, bool cosine,
                   bool skip_self, bool flip, View edges, View distances, int threads) {
  const int64_t queries = (y ? y : x).shape[0];
  std::vector<int64_t> segments, places(2 * queries);
  int64_t *const counts = places.data(), *const starts = counts + queries, total = 0;
  const auto plan = [&](Segment graph) {
    segments.insert(segments.end(), {graph.x_begin, graph.x_end, graph.y_begin, graph.y_end});
    const int64_t count = neighbors(graph, k, skip_self);
    for (int64_t query = graph.y_begin; query < graph.y_end; ++query, total += count) {
      counts[query] = count, starts[query] = total;
    }
  };
  if (!batch_x) plan({0, x.shape[0], 0, queries});
  if ((batch_x && !for_each_graph(batch_x, batch_y, plan)) || total != edges.shape[1]) return false;
  prefer_huge_pages<int64_t>(edges);
  return search(
      {.x = {x, {}, {}},
       .y = {y ? y : x, {}, {}},
       .width = x.shape[1],
       .magnitude = std::nan(""),
       .cosine = cosine,
       .is_self = !y,
       .skip_self = skip_self,
       .segments = {segments.data(), DType::kInt64, 2, {std::ssize(segments) / 4, 4}, {4, 1}},
       .counts = vector_of(counts, queries),
       .starts = vector_of(starts, queries),
       .x_ids = {},
       .y_ids = {},
       .out_queries = vector_of(edges.at<int64_t>(flip), total),
       .out_neighbors = vector_of(edges.at<int64_t>(!flip), total),
       .out_distances = distances},
      threads);
}

}  // namespace hopgt::knn
