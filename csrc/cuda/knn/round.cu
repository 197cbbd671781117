// Prepares the rows for the filter.
#include "cuda/knn/warps.cuh"

namespace hopgt::cuda {
namespace {

using namespace neighbors;

__global__ void measure_norms(View matrix, View norms) {
  const int64_t row = warp_index() * kWarp + lane();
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
  const int64_t index = warp_index() * kWarp + lane();
  if (index >= centres.shape[0] * problem.width) return;
  const Segment segment = problem.segment(index / problem.width);
  if (segment.points() == 0) return;
  centres.at<double>()[index] = knn::typical_value([&](int sample) {
    const int64_t row = segment.x_begin + knn::sampled_point(sample, segment.points());
    return feature(problem.x.values, row, index % problem.width) * normalizer(norms, row);
  });
}

// A warp a row.
__global__ void round_rows(const __grid_constant__ Problem problem, bool is_points, View centres,
                           double scale, RoundedRows rounded) {
  const View& matrix = is_points ? problem.x.values : problem.y.values;
  const int64_t row = warp_index();
  if (row >= matrix.shape[0]) return;
  const int64_t graph = find_graph(problem, row, [&](int64_t graph) {
    return is_points ? problem.segment(graph).x_begin : problem.segment(graph).y_begin;
  });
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
  for (int flip = 1; flip < kWarp; flip *= 2) sum += __shfl_xor_sync(kAllLanes, sum, flip);
  const float unit = knn::integer_unit(sum);
  const double per_unit = unit == 0 ? 0 : 1.0 / unit;

  int integer_sum = 0;
  for (int64_t step = 0; step < rounded.bytes.shape[0]; ++step) {
    const int64_t f = step * kWarp + lane();
    const int value = f < width ? static_cast<int>(rint(centred(f) * per_unit)) : 0;
    int8_t* const bytes = rounded.bytes.at<int8_t>(step, row) + lane() / 8 * 16 + lane() % 8;
    bytes[0] = static_cast<int8_t>((value + 128) >> 8);
    bytes[8] = static_cast<int8_t>(value);
    integer_sum += value * value;
  }
  integer_sum = __reduce_add_sync(kAllLanes, integer_sum);
  if (lane() != 0) return;
  const float squared_norm = knn::rounded_squared_norm(unit, integer_sum, width > 0 && factor == 0);
  rounded.scales.at<float2>()[row] = make_float2(unit, squared_norm);
}

}  // namespace

void knn_round(knn::Problem problem, View centres, RoundedRows x, RoundedRows y, Stream stream) {
  const auto for_each_side = [&](auto start) {
    start(true, problem.x.values, x);
    if (!problem.is_self) start(false, problem.y.values, y);
  };
  const auto blocks_for_threads = [](int64_t count) {
    return blocks_for(ceil_div<int64_t>(count, kWarp));
  };
  for_each_side([&](bool, const View& matrix, const RoundedRows& rounded) {
    launch(measure_norms, blocks_for_threads(rounded.norms.numel()), kThreads, 0, stream, matrix,
           rounded.norms);
  });
  launch(find_centres, blocks_for_threads(centres.numel()), kThreads, 0, stream, problem, x.norms,
         centres);
  for_each_side([&](bool is_points, const View& matrix, const RoundedRows& rounded) {
    launch(round_rows, blocks_for(matrix.shape[0]), kThreads, 0, stream, problem, is_points,
           centres, problem.filter_scale(), rounded);
  });
}

}  // namespace hopgt::cuda
