#include <algorithm>
#include <span>

#include "cpu/searches/knn/knn.h"
#include "cpu/searches/knn/lanes.h"
#include "cpu/pages.h"

namespace hopgt::knn {
namespace {

// The graphs that have queries, or none if a batch is out of order or of range.
template <class Index>
std::vector<Segment> graphs_of(const View& batch_x, const View& batch_y, int64_t highest_graph) {
  const std::span<const Index> x(batch_x.at<Index>(), batch_x.shape[0]);
  const std::span<const Index> y(batch_y.at<Index>(), batch_y.shape[0]);
  const auto is_valid = [&](std::span<const Index> batch) {
    Index faults = !batch.empty() && (batch.front() < 0 || batch.back() > highest_graph);
    for (size_t row = 1; row < batch.size(); ++row) faults |= batch[row] < batch[row - 1];
    return faults == 0;
  };
  std::vector<Segment> graphs;
  if (!is_valid(x) || !is_valid(y)) return graphs;
  for (Segment graph = {}; graph.y_end < std::ssize(y);) {
    const Index number = y[graph.y_begin = graph.y_end++];
    while (graph.y_end < std::ssize(y) && y[graph.y_end] == number) ++graph.y_end;
    while (graph.x_end < std::ssize(x) && x[graph.x_end] < number) ++graph.x_end;
    graph.x_begin = graph.x_end;
    while (graph.x_end < std::ssize(x) && x[graph.x_end] == number) ++graph.x_end;
    graphs.push_back(graph);
  }
  return graphs;
}

View vector_of(int64_t* values, int64_t size) { return {values, DType::kInt64, 1, {size}, {1}}; }

}  // namespace

SortedPlan::SortedPlan(int64_t points, int64_t queries, const View& batch_x, const View& batch_y,
                       int64_t highest_graph, int64_t k, bool skip_self)
    : k_(k), skip_self_(skip_self) {
  const auto find = batch_x.dtype == DType::kInt32 ? graphs_of<int32_t> : graphs_of<int64_t>;
  graphs_ =
      batch_x ? find(batch_x, batch_y, highest_graph) : std::vector{Segment{0, points, 0, queries}};
  for (const Segment& graph : graphs_) edges_ += graph.queries() * neighbors(graph);
}

int64_t SortedPlan::neighbors(Segment graph) const {
  return std::clamp<int64_t>(graph.points() - skip_self_, 0, k_);
}

bool SortedPlan::search(const View& x, const View& y, bool cosine, bool flip, const View& edges,
                        const View& distances, int threads) const {
  const int64_t queries = (y ? y : x).shape[0], graphs = std::ssize(graphs_);
  const auto numbers = allocate<int64_t>(2 * queries + 4 * graphs);
  int64_t *const counts = numbers.get(), *const starts = counts + queries, total = 0;
  int64_t* const segments = starts + queries;
  std::memcpy(segments, graphs_.data(), graphs * sizeof(Segment));
  for (const Segment& graph : graphs_) {
    const int64_t count = neighbors(graph);
    for (int64_t query = graph.y_begin; query < graph.y_end; ++query, total += count) {
      counts[query] = count, starts[query] = total;
    }
  }
  prefer_huge_pages<int64_t>(edges);
  return knn::search({.x = {x, {}, {}},
                      .y = {y ? y : x, {}, {}},
                      .width = x.shape[1],
                      .magnitude = std::nan(""),
                      .cosine = cosine,
                      .is_self = !y,
                      .skip_self = skip_self_,
                      .segments = {segments, DType::kInt64, 2, {graphs, 4}, {4, 1}},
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
