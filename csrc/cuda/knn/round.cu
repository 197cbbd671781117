// Centres and scales the rows, and rounds them to float16 for filter.cu.
#include <cuda_fp16.h>

#include "cuda/knn/warps.cuh"

namespace hopgt::cuda {
namespace {

using namespace neighbors;

// In this kernel and in `round_rows`, the grid's second row takes the queries.
__global__ void measure_norms(const __grid_constant__ Problem problem, View of_x, View of_y) {
  const View &matrix = blockIdx.y ? problem.y.values : problem.x.values,
             &norms = blockIdx.y ? of_y : of_x;
  const int64_t row = thread_index();
  if (row >= matrix.shape[0]) return;
  double sum = 0;
  for (int64_t f = 0; f < matrix.shape[1]; ++f) {
    sum += knn::unfused_product(feature(matrix, row, f), feature(matrix, row, f));
  }
  *norms.at<double>(row) = sqrt(sum);
}

__device__ double normalizer(const View& norms, int64_t row) {
  return norms ? knn::normalizer(*norms.at<double>(row)) : 1;
}

__global__ void find_centres(const __grid_constant__ Problem problem, View norms, View centres) {
  const int64_t index = thread_index();
  if (index >= centres.shape[0] * problem.width) return;
  const Segment segment = problem.segment(index / problem.width);
  if (segment.points() == 0) return;
  centres.at<double>()[index] = knn::typical_value([&](int sample) {
    const int64_t row = segment.x_begin + knn::sampled_point(sample, segment.points());
    return feature(problem.x.values, row, index % problem.width) * normalizer(norms, row);
  });
}

__device__ double sum_of_lanes(double sum) {
  for (int flip = 1; flip < kWarp; flip *= 2) sum += __shfl_xor_sync(kAllLanes, sum, flip);
  return sum;
}

// A warp a row.
__global__ void round_rows(const __grid_constant__ Problem problem, View centres, double scale,
                           const __grid_constant__ RoundedRows x,
                           const __grid_constant__ RoundedRows y) {
  const bool is_points = blockIdx.y == 0;
  const View& matrix = is_points ? problem.x.values : problem.y.values;
  const RoundedRows& rounded = is_points ? x : y;
  const int64_t row = warp_index();
  if (row >= matrix.shape[0]) return;
  const int64_t graph = is_points ? graph_of_point(problem, row) : graph_of_query(problem, row);
  const Segment segment = problem.segment(graph);
  if (segment.points() == 0) return;
  if (is_points && (row < segment.x_begin || row >= segment.x_end)) return;  // It has no queries.

  const double factor = normalizer(rounded.norms, row);
  // Where the filter's bound does not hold, all rows are alike to it and every point passes.
  const int64_t width = problem.can_filter() ? problem.width : 0;
  const auto centred = [&](int64_t f) {
    return (feature(matrix, row, f) * factor - *centres.at<double>(graph, f)) * scale;
  };
  double sum = 0;
  for (int64_t f = lane(); f < width; f += kWarp) sum += centred(f) * centred(f);
  const float unit = knn::integer_unit(sum_of_lanes(sum));
  const double per_unit = unit == 0 ? 0 : 1.0 / unit;

  sum = 0;
  for (int64_t step = 0; step < rounded.halves.shape[0]; ++step) {
    const int64_t f = step * kWarp + lane();
    const __half half = __double2half(f < width ? centred(f) * per_unit : 0);
    *rounded.halves.at<__half>(step, row, lane()) = half;
    const double value = __half2float(half);
    sum += value * value;
  }
  sum = sum_of_lanes(sum);
  if (lane() != 0) return;
  const float squared_norm = knn::rounded_squared_norm(unit, sum, width > 0 && factor == 0);
  rounded.scales.at<float2>()[row] = make_float2(unit, squared_norm);
}

}  // namespace

void knn_round(knn::Problem problem, View centres, RoundedRows x, RoundedRows y, Stream stream) {
  const int64_t rows = std::max(problem.x.values.shape[0], problem.y.values.shape[0]);
  const unsigned sides = problem.is_self ? 1 : 2;
  if (problem.cosine) {
    launch(measure_norms, dim3(blocks_for_threads(rows), sides), kThreads, 0, stream, problem,
           x.norms, y.norms);
  }
  launch(find_centres, blocks_for_threads(centres.numel()), kThreads, 0, stream, problem, x.norms,
         centres);
  launch(round_rows, dim3(blocks_for(rows), sides), kThreads, 0, stream, problem, centres,
         problem.filter_scale(), x, y);
}

}  // namespace hopgt::cuda
