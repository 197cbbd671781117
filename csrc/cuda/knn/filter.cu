// KNN's filter. One kernel estimates distances on the tensor cores and keeps a shortlist for each
// query. A second gives the shortlisted points exact distances and writes the edges.
#include "cuda/knn/shortlist.cuh"

namespace hopgt::cuda {
namespace {

using namespace neighbors;

// A block takes 128 queries past tiles of 64 points, which it holds in shared memory. A warp has 32
// of the queries. With row = lane / 4 and slot = lane % 4, a lane holds the results of the queries
// row + 8 q with the points 8 group + 2 slot + {0, 1}.
constexpr int kQueries = 4, kGroups = 8, kTilePoints = 8 * kGroups, kTileQueries = kThreads;
constexpr int kStagedSteps = 4;  // Of 32 features.

using StagedPoints = int4[kStagedSteps][kTilePoints * 4];
using Dots = float4[kQueries / 2][kGroups];

// sums += a · bᵀ over 16 float16 features. A lane gives 4 of them for each of two queries (x and z,
// y and w of `a`) and for the point `row`.
__device__ void multiply_add(float4& sums, int4 a, int2 b) {
#ifdef __CUDACC__
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  sums = emulator::mma_m16n8k16(a, b, sums);
#endif
}

// The whole block calls it. Rows past `last_point` repeat it.
__device__ void multiply_tile(const Search& search, const int (&queries)[kQueries],
                              bool has_queries, int first_point, int last_point,
                              StagedPoints& staged, Dots& dots) {
  const View &x = search.x.halves, &y = search.y.halves;
  for (int64_t first_step = 0; first_step < x.shape[0]; first_step += kStagedSteps) {
    const int steps = static_cast<int>(min(x.shape[0] - first_step, int64_t{kStagedSteps}));
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < steps * kTilePoints * 4; i += kThreads) {
      const int step = i / (kTilePoints * 4), place = i % (kTilePoints * 4);
      const int64_t row =
          (first_step + step) * x.shape[1] + min(first_point + place / 4, last_point);
      staged[step][place] = __ldg(x.at<int4>() + 4 * row + place % 4);
    }
    __syncthreads();
    for (int step = 0; has_queries && step < steps; ++step) {
      const int4* const of_queries =
          y.at<int4>() + 4 * (first_step + step) * y.shape[1] + lane() % 4;
      int4 rows[kQueries];
#pragma unroll
      for (int q = 0; q < kQueries; ++q) rows[q] = __ldg(of_queries + int64_t{4} * queries[q]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int4 point = staged[step][group * kWarp + lane()];
#pragma unroll
        for (int pair = 0; pair < kQueries / 2; ++pair) {
          const int4 a = rows[2 * pair], b = rows[2 * pair + 1];
          multiply_add(dots[pair][group], make_int4(a.x, b.x, a.y, b.y),
                       make_int2(point.x, point.y));
          multiply_add(dots[pair][group], make_int4(a.z, b.z, a.w, b.w),
                       make_int2(point.z, point.w));
        }
      }
    }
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

// A block takes a tile of queries past one part of their graph's points.
__global__ __launch_bounds__(kThreads, 3) void filter(const __grid_constant__ Search search) {
  __shared__ StagedPoints staged;
  __shared__ int all_sizes[kTileQueries];
  int* const sizes = all_sizes + threadIdx.x / kWarp * kWarp;
  const Problem& problem = search.problem;
  const int64_t tile = blockIdx.x, part = blockIdx.y;
  const int64_t graph = find_graph(problem, tile, [&](int64_t g) { return first_tile(search, g); });
  const Segment segment = problem.segment(graph);
  const int64_t of_block =
      max(segment.y_begin, search.first_query) + (tile - first_tile(search, graph)) * kTileQueries;
  const int64_t begin = of_block + threadIdx.x / kWarp * kWarp,
                end = min(segment.y_end, search.end_query());
  if (of_block >= end || segment.points() == 0) return;

  int queries[kQueries];
  float2 query_scales[kQueries];
  float thresholds[kQueries];
#pragma unroll
  for (int q = 0; q < kQueries; ++q) {
    const int64_t query = begin + 8 * q + lane() / 4;
    queries[q] = static_cast<int>(min(query, end - 1));
    query_scales[q] = search.y.scales.at<float2>()[queries[q]];
    query_scales[q].x *= -2;
    thresholds[q] =
        query < end && problem.count(query) > 0
            ? search.margin.first_threshold(search.scaled_reach, sqrtf(query_scales[q].y))
            : -FLT_MAX;
  }
  sizes[lane()] = 0;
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
    Dots dots = {};
    multiply_tile(search, queries, begin < end, first_point, last_point, staged, dots);
    if (begin >= end) continue;

    bool is_full = false;
#pragma unroll
    for (int column = 0; column < 2 * kGroups; ++column) {
      const int point = first_point + column / 2 * 8 + lane() % 4 * 2 + column % 2;
      const float2 scales = __ldg(search.x.scales.at<float2>() + min(point, last_point));
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        const float4 four = dots[q / 2][column / 2];
        const float dot = q % 2 ? (column % 2 ? four.w : four.z) : (column % 2 ? four.y : four.x);
        const float estimate =
            dot * (scales.x * query_scales[q].x) + (scales.y + query_scales[q].y);
        if (estimate > thresholds[q]) continue;
        if (point > last_point || (problem.skip_self && point == queries[q])) continue;
        const int place = atomicAdd(&sizes[8 * q + lane() / 4], 1);
        search.list(queries[q], part)[place] = {Candidate::kUnmeasured, estimate, point};
        is_full |= place >= full;
      }
    }
    if (!__any_sync(kAllLanes, is_full)) continue;
    __syncwarp();
    const bool needs_room = sizes[lane()] > full;
    for (unsigned rows = __ballot_sync(kAllLanes, needs_room); rows != 0; rows &= rows - 1) {
      const int row = __ffs(rows) - 1;
      const float threshold = make_room(search, begin + row, part, sizes[row]);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        if (row == 8 * q + lane() / 4) thresholds[q] = fminf(thresholds[q], threshold);
      }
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
  write_edges(problem, query, list.entries, list.size);
}

}  // namespace

void knn_filter(knn::Problem problem, RoundedRows x, RoundedRows y, int64_t first_query, View lists,
                View sizes, Stream stream) {
  const Search search{problem,
                      x,
                      y,
                      first_query,
                      lists,
                      sizes,
                      knn::Margin::for_float16(problem),
                      problem.scaled_reach()};
  const int64_t queries = lists.shape[0],
                tiles = queries / kTileQueries + problem.segments.shape[0];
  const dim3 blocks(static_cast<unsigned>(tiles), static_cast<unsigned>(search.parts()));
  launch(filter, blocks, kThreads, 0, stream, search);
  launch(finish, blocks_for(queries), kThreads, 0, stream, search);
}

}  // namespace hopgt::cuda
