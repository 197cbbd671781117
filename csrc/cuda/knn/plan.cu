// Plans a search of sorted batches on the device, so that the host waits only once.
#include <algorithm>

#include "cuda/knn/warps.cuh"

namespace hopgt::cuda {
namespace {

using namespace neighbors;

enum Summary { kGraphs, kMostNeighbors, kMagnitude, kIsVoid };

__device__ int64_t integer(const View& values, int64_t row) {
  if (!values) return 0;
  return values.dtype == DType::kInt32 ? *values.at<int32_t>(row) : *values.at<int64_t>(row);
}

// The number of rows in the graphs up to `graph`.
__device__ int64_t rows_up_to(const View& batch, int64_t rows, int64_t graph) {
  int64_t low = 0, high = rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    integer(batch, middle) <= graph ? low = middle + 1 : high = middle;
  }
  return low;
}

__device__ bool is_in_order(const View& batch, int64_t row, int64_t limit) {
  const int64_t graph = integer(batch, row);
  return graph >= (row > 0 ? max(integer(batch, row - 1), int64_t{0}) : 0) && graph < limit;
}

// Without the sign, doubles are in the order of their bits, and NaN is above infinity.
__device__ unsigned long long highest_bits(const View& matrix) {
  unsigned long long highest = 0;
  for (int64_t i = thread_index(); i < matrix.numel(); i += int64_t{gridDim.x} * kThreads) {
    const double value = feature(matrix, i / matrix.shape[1], i % matrix.shape[1]);
    highest =
        max(highest, static_cast<unsigned long long>(__double_as_longlong(value) & INT64_MAX));
  }
  return highest;
}

__device__ void raise(const View& summary, Summary field, unsigned long long value) {
  for (int flip = 1; flip < kWarp; flip *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, flip));
  if (lane() == 0 && value > 0) atomicMax(summary.at<unsigned long long>(field), value);
}

// A thread takes the point, the query and the graph of its number.
__global__ void plan(const __grid_constant__ Request request, View segments, View counts,
                     View summary) {
  const int64_t index = thread_index(), points = request.x.shape[0], queries = request.y.shape[0];
  const auto points_up_to = [&](int64_t graph) {
    return rows_up_to(request.batch_x, points, graph);
  };
  const int64_t last = min(integer(request.batch_y, queries - 1), request.graph_limit - 1);
  if (index == 0) *summary.at<int64_t>(kGraphs) = last + 1;
  if (index <= last) {
    int64_t* const segment = segments.at<int64_t>(index);
    for (int end = 0; end < 2; ++end) {
      segment[end] = points_up_to(index - 1 + end);
      segment[2 + end] = rows_up_to(request.batch_y, queries, index - 1 + end);
    }
  }
  bool is_void = index < points && !is_in_order(request.batch_x, index, request.graph_limit);
  int64_t count = 0;
  if (index < queries) {
    const int64_t k = request.each_k ? integer(request.each_k, index) : request.k;
    is_void |= k < 0 || !is_in_order(request.batch_y, index, request.graph_limit);
    const int64_t graph = is_void ? 0 : integer(request.batch_y, index);
    const int64_t available = points_up_to(graph) - points_up_to(graph - 1) - request.skip_self;
    *counts.at<int64_t>(index) = count = max(min(k, available), int64_t{0});
  }
  const bool is_self = request.y.pointer == request.x.pointer && queries == points &&
                       request.y.stride[0] == request.x.stride[0];
  raise(summary, kMostNeighbors, count);
  raise(summary, kMagnitude,
        max(highest_bits(request.x), is_self ? 0ull : highest_bits(request.y)));
  raise(summary, kIsVoid, is_void);
}

}  // namespace

void knn_plan(Request request, View segments, View counts, View summary, Stream stream) {
  const int64_t threads =
      std::max({request.x.shape[0], request.y.shape[0], request.x.numel() / 64});
  launch(plan, blocks_for_threads(threads), kThreads, 0, stream, request, segments, counts,
         summary);
}

}  // namespace hopgt::cuda
