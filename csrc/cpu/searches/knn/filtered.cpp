// The filter, the default route for dense features. It estimates distances in int16, a block of
// points at a time, and each query keeps a shortlist of the points that could be its neighbours.
#include <mutex>

#include "cpu/parallel.h"
#include "cpu/route_log.h"
#include "cpu/searches/knn/cells.h"
#include "cpu/searches/knn/preprocess.h"
#include "cpu/searches/knn/quantized.h"
#include "cpu/searches/knn/routes.h"

namespace hopgt::knn {
namespace {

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

class Filter {
 public:
  Filter(const Graph& graph, const Quantized& points, const Quantized& queries)
      : graph_(graph), points_(points), queries_(queries) {}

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
        queries_.estimate(row, points_, columns.begin, columns.begin + size, strip, kStride);
      }
      float* const estimates = strip + row % kTileRows * kStride;
      const int64_t list = row - first, skipped = Mutual ? -1 : place_of_self(row, columns);
      if (skipped >= 0) estimates[skipped] = kInfinity<float>;
      if (!Mutual) {
        lists.offer_block(list, estimates, points_.ids() + columns.begin, size, scratch);
        continue;
      }
      const int count =
          find_hits<true>(estimates, size, lists.thresholds()[list], column_thresholds, hits);
      if (count > lists.capacity(list)) lists.tighten(list, estimates, size);
      for (int i = 0; i < count; ++i) {
        const int64_t column = columns.begin + hits[i];
        lists.offer(list, points_.id(column), estimates[hits[i]], scratch);
        lists.offer(column, queries_.id(row), estimates[hits[i]], scratch);
      }
    }
  }

  void search_all_blocks(Team team) const {
    const int64_t block = block_size(graph_.problem);
    const int64_t share = ceil_div<int64_t>(queries_.size(), team.size());
    const int64_t most_rows = points_.size() <= block ? 64 : 256;
    const int64_t task_rows = round_up(ceil_div(share, ceil_div(share, most_rows)), kTileRows);
    parallel_for(ceil_div(queries_.size(), task_rows), team.size(), [&](int64_t task, int thread) {
      const Range rows = block_at(task, task_rows, queries_.size());
      Shortlists lists = queries_.shortlists(graph_, rows.begin, rows.end - rows.begin);
      for (int64_t index = 0; index * block < points_.size(); ++index) {
        if (index > 0) check_interrupt();
        compare<false>(rows, block_at(index, block, points_.size()), lists, rows.begin,
                       team[thread]);
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        lists.finish(row - rows.begin, team[thread]);
      }
    });
  }

  // A self-search computes each pair of blocks once.
  void search_half_the_blocks(Team team) const {
    const int64_t block = block_size(graph_.problem), blocks = ceil_div(points_.size(), block);
    const auto range = [&](int64_t index) { return block_at(index, block, points_.size()); };
    Shortlists lists = queries_.shortlists(graph_, 0, queries_.size());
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
    parallel_for(ceil_div<int64_t>(queries_.size(), 64), team.size(),
                 [&](int64_t task, int thread) {
                   const Range rows = block_at(task, 64, queries_.size());
                   for (int64_t row = rows.begin; row < rows.end; ++row)
                     lists.finish(row, team[thread]);
                 });
  }

  // The same for one block. Threads would wait for each other's lists, so all estimates come first.
  void search_half_a_block(Team team) const {
    const int64_t size = points_.size(), panels = ceil_div<int64_t>(size, kFloats);
    const int64_t padded = round_up(size, kTileColumns), stride = padded + kFloats;
    const auto vectors = allocate<Floats>(panels * stride);
    float* const matrix = reinterpret_cast<float*>(vectors.get());
    parallel_for(panels, team.size(), [&](int64_t task, int) {
      const int64_t first = (panels - 1 - task) * kFloats;  // The longest go first.
      float* const rows = matrix + first * stride;
      for (int row = 0; row < kFloats; row += kTileRows) {
        queries_.estimate(first + row, points_, 0, first + kFloats, rows + row * stride, stride);
      }
      for (int64_t column = 0; column < first; column += kFloats) {
        Floats square[kFloats];
        for (int i = 0; i < kFloats; ++i) square[i] = load<Floats>(rows + i * stride + column);
        transpose(square);
        for (int i = 0; i < kFloats; ++i) store(matrix + (column + i) * stride + first, square[i]);
      }
    });
    parallel_for(panels, team.size(), [&](int64_t task, int thread) {
      const Range rows = block_at(task, kFloats, size);
      Shortlists lists = queries_.shortlists(graph_, rows.begin, rows.end - rows.begin);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        float* const estimates = matrix + row * stride;
        std::fill(estimates + size, estimates + padded, kInfinity<float>);
        if (graph_.problem.skip_self) estimates[row] = kInfinity<float>;
        lists.offer_block(row - rows.begin, estimates, points_.ids(), padded, team[thread]);
        lists.finish(row - rows.begin, team[thread]);
      }
    });
  }

 private:
  // Where the point that a query must not get stands in `columns`, or -1. The points ascend.
  int64_t place_of_self(int64_t row, Range columns) const {
    const int32_t *const begin = points_.ids() + columns.begin, *const end =
                                                                    points_.ids() + columns.end;
    const int64_t point = graph_.skipped(queries_.id(row));
    if (point < *begin || point > end[-1]) return -1;
    const int32_t* const found = std::lower_bound(begin, end, point);
    return *found == point ? found - begin : -1;
  }

  const Graph& graph_;
  const Quantized &points_, &queries_;
};

// For few queries, the threads share the points. Each block is rounded, used and dropped while it
// is in the cache.
void stream_points(const Graph& graph, std::span<const int32_t> ids, const Quantized& queries,
                   const std::vector<double>& centre, Team team) {
  const int64_t block = block_size(graph.problem), size = queries.size();
  std::vector<Shortlists> lists;
  while (lists.size() < team.size()) lists.push_back(queries.shortlists(graph, 0, size));
  parallel_for(ceil_div<int64_t>(ids.size(), block), team.size(), [&](int64_t index, int thread) {
    const auto [begin, end] = block_at(index, block, ids.size());
    const Quantized points(graph, Side::kPoints, ids.subspan(begin, end - begin), centre, 1);
    Filter(graph, points, queries)
        .compare<false>({0, size}, {0, end - begin}, lists[thread], 0, team[thread]);
  });
  Shortlists::finish_all(lists, team);
}

// Searches for some queries of the cell `own`, through the cells in reach, nearest first. The rows
// are rounded around that cell, since the margin grows with a query's distance from the origin.
void search_cells(const Graph& graph, std::span<const Cell> cells, const Cell& own,
                  std::span<const int32_t> ids, Nearest& scratch) {
  const Quantized queries(graph, Side::kQueries, ids, own.origin, 1);
  const int64_t size = queries.size(), block = block_size(graph.problem);
  Shortlists lists = queries.shortlists(graph, 0, size);
  std::vector<ScaledPosition> positions;
  std::vector<double> offsets;
  for (const int32_t query : ids) {
    positions.push_back(scaled_position(graph, Side::kQueries, query));
    offsets.push_back(distance_between(positions.back(), own.centre) * (1 + 0x1p-20));
  }
  std::vector<Neighbor> order;
  for (const Cell& cell : cells)
    order.push_back({distance_between(cell.centre, own.centre), std::ssize(order)});
  std::sort(order.begin(), order.end());
  std::vector<int64_t> tiles;
  for (const auto [between, index] : order) {
    const Cell& cell = cells[index];
    // A threshold is at least the squared distance of the query's last neighbour.
    const auto exceeds = [&](double bound, int64_t row) {
      return bound > 0 && bound * bound > lists.thresholds()[row];
    };
    tiles.clear();
    for (int64_t row = 0; row < size; ++row) {
      if (exceeds(cell.lower_bound(between) - offsets[row], row) ||
          exceeds(cell.lower_bound(distance_between(positions[row], cell.centre)), row)) {
        continue;
      }
      tiles.push_back(row / kTileRows);
      row |= kTileRows - 1;
    }
    for (int64_t part = 0; !tiles.empty() && part * block < std::ssize(cell.points); ++part) {
      check_interrupt();
      const auto [begin, end] = block_at(part, block, cell.points.size());
      const Quantized points(graph, Side::kPoints,
                             std::span(cell.points).subspan(begin, end - begin), own.origin, 1);
      for (const int64_t tile : tiles) {
        Filter(graph, points, queries)
            .compare<false>(block_at(tile, kTileRows, size), {0, end - begin}, lists, 0, scratch);
      }
    }
  }
  for (int64_t row = 0; row < size; ++row) lists.finish(row, scratch);
}

void search_without_cells(const Graph& graph, std::span<const int32_t> point_ids,
                          const std::vector<double>& centre, Team team) {
  const int threads = static_cast<int>(team.size());
  const bool has_many_blocks = std::ssize(point_ids) >= 3 * threads * block_size(graph.problem);
  const Quantized queries(graph, Side::kQueries, all_rows(graph.queries), centre, threads);
  if (graph.problem.is_self && std::ssize(point_ids) == graph.points) {
    const Filter filter(graph, queries, queries);
    // With a large k, selecting costs more than the products, and whole rows select faster.
    const bool shares_tiles = has_many_blocks && graph.most_neighbors() * 4096 <
                                                     graph.points * (graph.problem.width + 64);
    if (graph.points <= kLargestBlock && graph.problem.width >= 128) {
      log_route("half a block");
      return filter.search_half_a_block(team);
    }
    log_route(shares_tiles ? "half the blocks" : "all blocks");
    shares_tiles ? filter.search_half_the_blocks(team) : filter.search_all_blocks(team);
  } else if (has_many_blocks && queries.size() <= 512) {
    log_route("streamed points");
    stream_points(graph, point_ids, queries, centre, team);
  } else {
    log_route("all blocks");
    const Quantized points(graph, Side::kPoints, point_ids, centre, threads);
    Filter(graph, points, queries).search_all_blocks(team);
  }
}

}  // namespace

void search_filtered(const Graph& graph, Team team) {
  std::vector<int32_t> points = all_rows(graph.points);
  const std::vector<double> centre = typical_point(graph);
  std::vector<Cell> cells;
  if (graph.points >= 1024 && graph.queries >= 256) {  // Then looking adds a few percent at most.
    drop_surplus_duplicates(graph, points);
    if (points.size() >= 1024) cells = find_cells(graph, points, centre, team.size());
  }
  if (cells.empty()) return search_without_cells(graph, points, centre, team);
  log_route("cells");
  std::vector<std::pair<const Cell*, std::span<const int32_t>>> tasks;
  for (const Cell& cell : cells) {
    const int64_t size = cell.queries.size(), parts = ceil_div<int64_t>(size, 768);
    for (int64_t part = 0; part < parts; ++part) {
      const auto [begin, end] = block_at(part, ceil_div(size, parts), size);
      tasks.emplace_back(&cell, std::span(cell.queries).subspan(begin, end - begin));
    }
  }
  std::ranges::reverse(tasks);  // The strays take longest.
  parallel_for(tasks.size(), team.size(), [&](int64_t task, int thread) {
    search_cells(graph, cells, *tasks[task].first, tasks[task].second, team[thread]);
  });
}

}  // namespace hopgt::knn
