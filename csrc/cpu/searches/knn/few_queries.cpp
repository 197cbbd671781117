// The route for few queries: threads split the points, and read each point once.
#include <atomic>

#include "cpu/parallel.h"
#include "cpu/searches/knn/preprocess.h"
#include "cpu/searches/knn/routes.h"
#include "cpu/searches/knn/rows.h"
#include "cpu/searches/knn/shortlists.h"

namespace hopgt::knn {
namespace {

constexpr int kMostQueries = 96, kPanels = 2, kGroup = kPanels * kFloats;

// The estimates of a block stay in the first cache, and the first one sets a tight threshold.
int64_t block_size(int64_t queries) { return queries <= kTileRows ? kLargestBlock : 256; }

// Transposing the points pays once it spares enough sums across the lanes.
bool suits_panels(const Problem& problem, int64_t queries) {
  const int64_t most_for_rows =
      problem.width < 12 ? 0 : std::min<int64_t>(1 + problem.width / 8, 32);
  return is_dense_float32(problem) && queries > most_for_rows;
}

// A thread's estimates from all queries to a block of points.
class BlockEstimates {
 public:
  BlockEstimates(const Graph& graph, const RowScales& scales)
      : graph_(graph),
        scales_(scales),
        block_(std::min(block_size(graph.queries), round_up(graph.points, kTileColumns))),
        padded_width_(round_up(graph.problem.width, kFloats)),
        features_(suits_panels(graph.problem, graph.queries)
                      ? allocate<Floats>(kPanels * padded_width_)
                      : nullptr),
        estimates_(allocate<Floats>(round_up(graph.queries, kTileRows) * block_ / kFloats)) {}

  float* of(int64_t query) const {
    return reinterpret_cast<float*>(&estimates_[0]) + query * block_;
  }

  // Gives false if the margin does not hold for some of them.
  bool compute(int64_t begin, int64_t size) {
    int32_t highest;
    if (suits_panels(graph_.problem, graph_.queries)) {
      highest = by_panels(begin, size);
    } else {
      with_stored_type(graph_.problem.x.values,
                       [&]<class Stored>(Stored) { highest = by_rows<Stored>(begin, size); });
    }
    for (int64_t query = 0; query < graph_.queries; ++query) {
      std::fill(of(query) + size, of(query) + round_up(size, kTileColumns), kInfinity<float>);
    }
    return highest <= std::bit_cast<int32_t>(FloatMargin::kLargestEstimate);
  }

 private:
  // Both give the bits of the estimate of the largest size. NaN is above all.
  template <class Stored>
  [[gnu::noinline]] int32_t by_rows(int64_t begin, int64_t size) {
    using Rows = PointRows<Stored>;
    using Bits = simd::Vec<int32_t, Rows::kRows>;
    const int64_t row_bytes = graph_.problem.width * sizeof(Stored);
    const bool streams =
        graph_.queries == 1 && row_bytes >= 256 && graph_.points * row_bytes > 1 << 22;
    const int64_t ahead = ceil_div<int64_t>(4096, row_bytes) + (streams ? 0 : Rows::kUsuallyAtOnce);
    Bits highest = {};
    for (int64_t done = 0; done < size; done += Rows::kRows) {
      Rows points(graph_, size - done, [&](int lane) { return begin + done + lane; }, ahead);
      if (graph_.problem.cosine && !points.find_scales()) return INT32_MAX;
      int64_t query = 0;
      const auto in_tiles = [&]<int Queries>(std::integral_constant<int, Queries>) HOPGT_INLINED {
        for (; query + Queries <= graph_.queries; query += Queries) {
          typename Rows::Estimates values[Queries];
          const auto scale = [&](int64_t row) { return scales_[row]; };
          Queries == 1 && streams ? points.template estimate<1>(query, scale, values)
                                  : points.estimate(query, scale, values);
          for (int q = 0; q < Queries; ++q) {
            store(of(query + q) + done, values[q]);
            highest = simd::max(highest, (Bits)values[q] & INT32_MAX);
          }
        }
      };
      if constexpr (simd::kRegisters > 16) in_tiles(std::integral_constant<int, 4>{});
      in_tiles(std::integral_constant<int, 2>{});
      in_tiles(std::integral_constant<int, 1>{});
    }
    return simd::reduce_max(highest);
  }

  int32_t by_panels(int64_t begin, int64_t size) {
    const int64_t ahead = round_up<int64_t>(ceil_div<int64_t>(2048, graph_.problem.width), kGroup);
    const BroadcastRows queries(graph_, Side::kQueries, scales_);
    Ints highest = {};
    for (int64_t done = 0; done < size; done += kGroup) {
      Panel panels[kPanels];
      for (int p = 0; p < kPanels; ++p) {
        const int64_t first = begin + std::min(done + p * kFloats, size - 1);
        panels[p].features = &features_[p * padded_width_];
        if (!panels[p].load(graph_, Side::kPoints, first, begin + size - first, ahead))
          return INT32_MAX;
      }
      const auto tile = [&]<int Rows>(int64_t query, Floats(&estimates)[Rows][kPanels]) {
        queries.estimate(query, panels, estimates);
        HOPGT_UNROLL
        for (int i = 0; i < Rows * kPanels; ++i) {
          const Floats values = estimates[i / kPanels][i % kPanels];
          store(of(query + i / kPanels) + done + i % kPanels * kFloats, values);
          highest = simd::max(highest, (Ints)values & INT32_MAX);
        }
      };
      for (int64_t query = 0; query < graph_.queries; query += kTileRows) {
        Floats one[1][kPanels], several[kTileRows][kPanels];
        query + 1 == graph_.queries ? tile(query, one) : tile(query, several);
      }
    }
    return simd::reduce_max(highest);
  }

  const Graph& graph_;
  const RowScales& scales_;
  const int64_t block_, padded_width_;
  std::unique_ptr<Floats[]> features_, estimates_;
};

}  // namespace

bool suits_few_queries(const Problem& problem, Segment segment) {
  if (problem.x.row_starts || problem.is_self) return false;
  // Only float32 has panels. Where a half type would gain from them, it is better widened.
  const int64_t most = is_dense_float32(problem) ? kMostQueries
                       : problem.x.values.is_half()
                           ? std::min<int64_t>(kMostQueries, 2 + problem.width / 4)
                           : 8;
  return problem.width > 0 && problem.width <= FloatMargin::kWidest && segment.queries() <= most;
}

bool search_few_queries(const Problem& problem, Segment segment, Team team) {
  const Graph graph(problem, segment, 1, false);
  const RowScales scales(graph, Side::kQueries);
  const std::vector<int32_t> query_ids = all_rows(graph.queries);
  const FloatMargin margin(problem);
  // Long runs keep each thread's reads in order. Another thread gains from about half a megabyte.
  const int64_t words = problem.width * (problem.x.values.dtype == DType::kFloat64 ? 2 : 1);
  const int64_t steps = graph.points * (words + 16) * (graph.queries + 2) / 3;
  const int64_t shares = std::max(steps >> 20, std::clamp<int64_t>(steps >> 17, 1, team.size()));
  const int64_t run = round_up(ceil_div(graph.points, shares), kTileColumns);
  const int64_t block = block_size(graph.queries), runs = ceil_div(graph.points, run);
  team = team.first(std::min<int64_t>(team.size(), runs));
  std::vector<Shortlists> lists;
  std::vector<BlockEstimates> estimates;
  while (lists.size() < team.size()) {
    lists.emplace_back(graph, query_ids, Margin(margin.growth, margin.slack));
    estimates.emplace_back(graph, scales);
  }
  std::atomic<bool> in_range = scales.in_range();
  parallel_for(runs, team.size(), [&](int64_t task, int thread) {
    const int64_t end = std::min(graph.points, (task + 1) * run);
    for (int64_t begin = task * run; begin < end && in_range; begin += block) {
      const int size = static_cast<int>(std::min(block, end - begin));
      if (!estimates[thread].compute(begin, size)) return void(in_range = false);
      alignas(64) int32_t ids[kLargestBlock];
      std::iota(ids, ids + round_up(size, kTileColumns), static_cast<int32_t>(begin));
      for (int64_t query = 0; query < graph.queries; ++query) {
        lists[thread].offer_block(query, estimates[thread].of(query), ids,
                                  round_up(size, kTileColumns), team[thread]);
      }
    }
  });
  if (in_range) Shortlists::finish_all(lists, team);
  return in_range;
}

}  // namespace hopgt::knn
