// The filter on the integer tensor cores, fused with selection, and the kernel that settles it.
//
// An int16 product is four int8 products, and integer sums are exact, so the CPU's margin holds as
// it is. Nothing is assumed about how the tensor cores round.
#include <cfloat>

#include "cuda/knn/shortlist.cuh"

namespace hopgt::cuda {
namespace {

using namespace neighbors;

// A warp's tile is 16 queries by 4 groups of 8 points. With row = lane / 4 and slot = lane % 4, a
// lane holds the results of the queries row and row + 8 with each group's points 2 slot + {0, 1}.
constexpr int kTileQueries = 16, kGroups = 4, kTilePoints = 8 * kGroups;

// sums += a · bᵀ over 32 int8 features. A lane gives 8 of them for each of its two queries (x and
// z, y and w of `a`) and for the point `row`.
__device__ void multiply_add(int4& sums, int4 a, int2 b) {
#ifdef __CUDACC__
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums.x), "+r"(sums.y), "+r"(sums.z), "+r"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  sums = emulator::mma_m16n8k32(a, b, sums);
#endif
}

// The sums of high × high, high × low + low × high, and low × low bytes.
struct ByteSums {
  int4 high, mixed, low;

  // The total fits int32, so the parts may wrap around.
  __device__ float dot(int query, int point) const {
    const auto pick = [&](int4 v) -> unsigned {
      return query ? (point ? v.w : v.z) : (point ? v.y : v.x);
    };
    return static_cast<float>(
        static_cast<int>((pick(high) << 16) + (pick(mixed) << 8) + pick(low)));
  }
};

// Rows past `last_point` repeat it.
__device__ void multiply_tile(const Search& search, const int (&queries)[2], int first_point,
                              int last_point, ByteSums (&sums)[kGroups]) {
  const int4* of_queries = search.y.bytes.at<int4>() + lane() % 4;
  const int4* of_points = search.x.bytes.at<int4>() + lane() % 4;
#pragma unroll 2
  for (int64_t step = 0; step < search.x.bytes.shape[0]; ++step) {
    const int4 upper = __ldg(of_queries + int64_t{4} * queries[0]);
    const int4 lower = __ldg(of_queries + int64_t{4} * queries[1]);
    const int4 high = make_int4(upper.x, lower.x, upper.y, lower.y);
    const int4 low = make_int4(upper.z, lower.z, upper.w, lower.w);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int point = min(first_point + 8 * group + lane() / 4, last_point);
      const int4 bytes = __ldg(of_points + int64_t{4} * point);
      multiply_add(sums[group].high, high, make_int2(bytes.x, bytes.y));
      multiply_add(sums[group].mixed, high, make_int2(bytes.z, bytes.w));
      multiply_add(sums[group].low, low, make_int2(bytes.z, bytes.w));
      multiply_add(sums[group].mixed, low, make_int2(bytes.x, bytes.y));
    }
    of_queries += 4 * search.y.bytes.shape[1];
    of_points += 4 * search.x.bytes.shape[1];
  }
}

// Frees a good part of a full list, and gives the new threshold.
__device__ float make_room(const Search& search, int64_t query, int64_t part, int& size) {
  const int64_t k = search.problem.count(query), full = search.capacity() - kTilePoints;
  Shortlist list{search, query, search.list(query, part), size};
  const float threshold = list.shrink(k / 8);
  if (list.size > full - (full - k) / 4) list.settle();  // Ties.
  if (lane() == 0) size = static_cast<int>(list.size);
  return threshold;
}

// The number of a graph's first tile of queries. A graph wastes one number at most.
__device__ int64_t first_tile(const Search& search, int64_t graph) {
  const int64_t begin = min(search.problem.segment(graph).y_begin, search.end_query());
  return max(begin - search.first_query, int64_t{0}) / kTileQueries + graph;
}

// A warp takes a tile of queries past one part of their graph's points.
__global__ __launch_bounds__(kThreads, 3) void filter(const __grid_constant__ Search search) {
  __shared__ int all_sizes[kWarps][kTileQueries];
  int* const sizes = all_sizes[threadIdx.x / kWarp];
  const Problem& problem = search.problem;
  const int64_t tile = warp_index(), part = blockIdx.y;
  const int64_t graph = find_graph(problem, tile, [&](int64_t g) { return first_tile(search, g); });
  const Segment segment = problem.segment(graph);
  const int64_t begin =
      max(segment.y_begin, search.first_query) + (tile - first_tile(search, graph)) * kTileQueries;
  const int64_t end = min(min(segment.y_end, search.end_query()), begin + kTileQueries);
  if (begin >= end || segment.points() == 0) return;

  int queries[2];
  float2 query_scales[2];
  float thresholds[2];
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const int64_t query = begin + 8 * q + lane() / 4;
    queries[q] = static_cast<int>(min(query, end - 1));
    query_scales[q] = search.y.scales.at<float2>()[queries[q]];
    query_scales[q].x *= -2;
    thresholds[q] = query < end && problem.count(query) > 0 ? FLT_MAX : -FLT_MAX;
  }
  if (lane() < kTileQueries) sizes[lane()] = 0;
  __syncwarp();

  // Tiles come in a scattered order. In sorted data, each would otherwise beat all before it.
  const int tiles = static_cast<int>(ceil_div<int64_t>(segment.points(), kTilePoints));
  const int unused_bits = __clz((tiles - 1) | 1), last_point = static_cast<int>(segment.x_end - 1);
  const unsigned mask = ~0u >> unused_bits, stride = (0x9E3779B9u >> unused_bits) | 1;
  const auto first_turn = [&](int64_t part) {
    return static_cast<unsigned>((mask + int64_t{1}) * part / search.parts());
  };
  const int64_t full = search.capacity() - kTilePoints;
  for (unsigned turn = first_turn(part), end_turn = first_turn(part + 1); turn < end_turn; ++turn) {
    const int point_tile = turn * stride & mask;
    if (point_tile >= tiles) continue;
    const int first_point = static_cast<int>(segment.x_begin) + point_tile * kTilePoints;
    ByteSums sums[kGroups] = {};
    multiply_tile(search, queries, first_point, last_point, sums);

    bool is_full = false;
#pragma unroll
    for (int column = 0; column < 2 * kGroups; ++column) {
      const int point = first_point + column / 2 * 8 + lane() % 4 * 2 + column % 2;
      const float2 scales = __ldg(search.x.scales.at<float2>() + min(point, last_point));
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const float estimate =
            sums[column / 2].dot(q, column % 2) * (scales.x * query_scales[q].x) +
            (scales.y + query_scales[q].y);
        if (estimate > thresholds[q]) continue;
        if (point > last_point || (problem.skip_self && point == queries[q])) continue;
        const int place = atomicAdd(&sizes[8 * q + lane() / 4], 1);
        search.list(queries[q], part)[place] = {Candidate::kUnmeasured, estimate, point};
        is_full |= place >= full;
      }
    }
    if (!__any_sync(kAllLanes, is_full)) continue;
    __syncwarp();
    const bool needs_room = lane() < kTileQueries && sizes[lane()] > full;
    for (unsigned rows = __ballot_sync(kAllLanes, needs_room); rows != 0; rows &= rows - 1) {
      const int row = __ffs(rows) - 1;
      const float threshold = make_room(search, begin + row, part, sizes[row]);
      if (row == lane() / 4) thresholds[0] = threshold;
      if (row == lane() / 4 + 8) thresholds[1] = threshold;
    }
    __syncwarp();
  }
  __syncwarp();
  if (begin + lane() < end) search.size(begin + lane(), part) = sizes[lane()];
}

// A warp joins the lists of a query, and writes its edges.
__global__ __launch_bounds__(kThreads) void finish(const __grid_constant__ Search search) {
  const Problem& problem = search.problem;
  const int64_t query = search.first_query + warp_index();
  if (query >= search.end_query() || problem.count(query) == 0) return;
  Shortlist list{search, query, search.list(query, 0), search.size(query, 0)};
  for (int64_t part = 1; part < search.parts(); ++part) {
    list.append(search.list(query, part), search.size(query, part), FLT_MAX);
  }
  list.shrink(0);
  list.settle();
  const int64_t start = *problem.starts.at<int64_t>(query);
  for (int64_t i = lane(); i < list.size; i += kWarp) {
    const Candidate best = list.entries[i];
    *problem.out_queries.at<int64_t>(start + i) = knn::original_row(problem.y_ids, query);
    *problem.out_neighbors.at<int64_t>(start + i) = knn::original_row(problem.x_ids, best.point);
    if (problem.out_distances) problem.write_distance(start + i, best.distance);
  }
}

}  // namespace

void knn_search(knn::Problem problem, RoundedRows x, RoundedRows y, int64_t first_query, View lists,
                View sizes, Stream stream) {
  const Search search{problem, x, y, first_query, lists, sizes, knn::Margin(problem)};
  const int64_t queries = lists.shape[0],
                tiles = queries / kTileQueries + problem.segments.shape[0];
  const dim3 blocks(blocks_for(tiles), static_cast<unsigned>(search.parts()));
  launch(filter, blocks, kThreads, 0, stream, search);
  launch(finish, blocks_for(queries), kThreads, 0, stream, search);
}

}  // namespace hopgt::cuda
