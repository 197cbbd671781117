#include "cpu/searches/knn/cells.h"

#include "cpu/parallel.h"
#include "cpu/searches/knn/preprocess.h"
#include "cpu/searches/knn/quantized.h"

namespace hopgt::knn {
namespace {

constexpr int kTrials = 16, kSamplesPerCell = 8;
constexpr double kMostVisited = 0.55;  // Of all pairs. A self-search without cells computes half.

std::vector<int32_t> evenly_spaced(int64_t count, int64_t size, auto row) {
  std::vector<int32_t> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = row((2 * i + 1) * size / (2 * count));
  return rows;
}

// The estimates from a row to all of `points`. The other rows of its tile come for free.
class RowEstimates {
 public:
  RowEstimates(const Quantized& rows, const Quantized& points)
      : rows_(rows),
        points_(points),
        size_(round_up(points.size(), kFloats)),
        tile_(kTileRows * size_) {}

  std::span<float> operator[](int64_t row) {
    const int64_t first = row - row % kTileRows;
    if (std::exchange(first_, first) != first)
      rows_.estimate(first, points_, 0, size_, tile_.data(), size_);
    return std::span(tile_).subspan(row % kTileRows * size_, size_);
  }

 private:
  const Quantized &rows_, &points_;
  int64_t size_, first_ = -1;
  std::vector<float> tile_;
};

// Farthest points reach every cluster before they return to one, which random points do not. It
// takes `count` of them, or more if those cover the sample twice as closely.
std::vector<int32_t> farthest_points(const Quantized& sample, int64_t count) {
  std::vector<float> nearest(sample.size(), kLargest);
  std::vector<int32_t> seeds;
  RowEstimates estimates(sample, sample);
  float close_enough = -1;
  for (int64_t next = 0; std::ssize(seeds) < std::min(4 * count, kLargestBlock);) {
    seeds.push_back(sample.id(next));
    const std::span<float> row = estimates[next];
    for (size_t i = 0; i < nearest.size(); ++i) nearest[i] = std::min(nearest[i], row[i]);
    next = std::ranges::max_element(nearest) - nearest.begin();
    if (std::ssize(seeds) == count) close_enough = nearest[next] / 4;
    if (std::ssize(seeds) > count && nearest[next] < close_enough) return seeds;
  }
  seeds.resize(count);
  return seeds;
}

// The rows nearest to each seed, and last those that would stretch their cell far past the others.
std::vector<std::vector<int32_t>> assign(const Graph& graph, Side side,
                                         std::span<const int32_t> ids, const Quantized& seeds,
                                         const std::vector<double>& origin, int threads) {
  constexpr int64_t kRows = 256;
  std::vector<int32_t> cell_of(ids.size());
  std::vector<float> distances(ids.size());
  parallel_for(ceil_div<int64_t>(ids.size(), kRows), threads, [&](int64_t task, int) {
    const int64_t first = task * kRows, size = std::min(kRows, std::ssize(ids) - first);
    const Quantized rows(graph, side, ids.subspan(first, size), origin, 1);
    RowEstimates estimates(rows, seeds);
    for (int64_t row = 0; row < size; ++row) {
      const std::span<float> values = estimates[row];
      Floats lowest = load<Floats>(values.data());
      for (size_t i = 0; i < values.size(); i += kFloats)
        lowest = simd::min(lowest, load<Floats>(&values[i]));
      int32_t hits[kLargestBlock + kFloats];
      find_hits<false>(values.data(), values.size(), reduce_min(lowest), nullptr, hits);
      cell_of[first + row] = hits[0], distances[first + row] = std::abs(values[hits[0]]);
    }
  });
  std::vector<std::vector<float>> spreads(seeds.size());
  for (size_t i = 0; i < ids.size(); ++i) spreads[cell_of[i]].push_back(distances[i]);
  for (std::vector<float>& spread : spreads) {
    std::ranges::nth_element(spread, spread.begin() + spread.size() * 9 / 10);
  }
  std::vector<std::vector<int32_t>> members(seeds.size() + 1);
  for (size_t i = 0; i < ids.size(); ++i) {
    const std::vector<float>& spread = spreads[cell_of[i]];
    const bool is_stray = distances[i] > 1.6f * spread[spread.size() * 9 / 10];
    members[is_stray ? seeds.size() : cell_of[i]].push_back(ids[i]);
  }
  return members;
}

void enclose(const Graph& graph, Cell& cell) {
  std::vector<ScaledPosition> positions;
  cell.centre.resize(graph.problem.width);
  for (const int32_t point : cell.points) {
    const ScaledPosition& position =
        positions.emplace_back(scaled_position(graph, Side::kPoints, point));
    for (size_t f = 0; f < position.size(); ++f) cell.centre[f] += position[f];
  }
  for (double& sum : cell.centre) sum /= std::max<size_t>(positions.size(), 1);
  for (const ScaledPosition& position : positions) {
    cell.radius = std::max(cell.radius, distance_between(position, cell.centre) * (1 + 0x1p-20));
  }
}

}  // namespace

ScaledPosition scaled_position(const Graph& graph, Side side, int64_t row) {
  ScaledPosition position(graph.problem.width);
  graph.position(side, row, position.data());
  for (const double scale = graph.problem.filter_scale(); double& value : position) value *= scale;
  return position;
}

double distance_between(const ScaledPosition& a, const ScaledPosition& b) {
  Doubles sums = {};
  for (int64_t f = 0, width = a.size(); f < width; f += kDoubles) {
    const int size = static_cast<int>(std::min<int64_t>(width - f, kDoubles));
    const Doubles gap = load_first(&a[f], size) - load_first(&b[f], size);
    sums += gap * gap;
  }
  return std::sqrt(simd::reduce_sum(sums));
}

std::vector<Cell> find_cells(const Graph& graph, std::span<const int32_t> points,
                             const std::vector<double>& origin, int threads) {
  const int64_t size = points.size();
  const int64_t count = std::clamp<int64_t>(
      std::min({static_cast<int64_t>(std::sqrt(size)), size / 128, graph.queries / 32}), 24,
      kLargestBlock);
  const auto some =
      evenly_spaced(kSamplesPerCell * count, size, [&](int64_t i) { return points[i]; });
  const Quantized sample(graph, Side::kPoints, some, origin, threads);
  const auto trials = evenly_spaced(kTrials, graph.queries, std::identity{});
  const Quantized queries(graph, Side::kQueries, trials, origin, 1);

  // A cell is about as wide as a query's neighbourhood, so what is within twice that is visited.
  RowEstimates estimates(queries, sample);
  double reaches[kTrials], near = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::span<float> row = estimates[trial].first(some.size());
    const auto kth = row.begin() + std::min(graph.count(trials[trial]) * sample.size() / size + 1,
                                            sample.size() - 1);
    std::ranges::nth_element(row, kth);
    near += std::ranges::count_if(row, [&](float value) { return value <= 3 * *kth; });
    reaches[trial] = std::sqrt(std::max(*kth, 0.f));
  }
  if (near > kMostVisited * kTrials * sample.size()) return {};

  const Quantized seeds(graph, Side::kPoints, farthest_points(sample, count), origin, 1);
  const auto of_points = assign(graph, Side::kPoints, points, seeds, origin, threads);
  const auto of_queries =
      graph.problem.is_self && size == graph.queries
          ? of_points
          : assign(graph, Side::kQueries, all_rows(graph.queries), seeds, origin, threads);
  std::vector<Cell> cells(of_points.size());
  parallel_for(cells.size(), threads, [&](int64_t index, int) {
    Cell& cell = cells[index] = {of_points[index], of_queries[index], origin, {}};
    if (index < seeds.size()) graph.position(Side::kPoints, seeds.id(index), cell.origin.data());
    enclose(graph, cell);
  });
  double visited = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const ScaledPosition query = scaled_position(graph, Side::kQueries, trials[trial]);
    for (const Cell& cell : cells) {
      if (cell.lower_bound(distance_between(query, cell.centre)) <= reaches[trial])
        visited += cell.points.size();
    }
  }
  if (visited > kMostVisited * kTrials * size) cells.clear();
  return cells;
}

}  // namespace hopgt::knn
