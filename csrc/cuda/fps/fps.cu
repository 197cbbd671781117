// Farthest point sampling, with one block per graph. Each thread keeps its own points' distances.
#include "cuda/fps/fps.h"
#include "cuda/launch.cuh"
#include "knn.h"

namespace hopgt::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr double kPicked = -1;

struct Farthest {
  double distance;
  int32_t point;

  // Of equal distances, the lowest index wins.
  __device__ void offer(Farthest other) {
    if (other.distance > distance || (other.distance == distance && other.point < point))
      *this = other;
  }

  __device__ void join_lanes() {
    for (int flip = 1; flip < kWarp; flip *= 2) {
      offer({__shfl_xor_sync(kAllLanes, distance, flip), __shfl_xor_sync(kAllLanes, point, flip)});
    }
  }
};

__global__ __launch_bounds__(kMostThreads) void sample(
    const __grid_constant__ FarthestPoints problem, double* distances) {
  __shared__ Farthest of_warps[2][kWarp];  // Picks take turns, so that one barrier is enough.
  const SampledGraph graph = problem.graph(blockIdx.x);
  const unsigned lane = threadIdx.x % kWarp;
  for (int64_t place = graph.out_begin, picked = graph.first;; ++place) {
    if (threadIdx.x == 0) *problem.out.at<int64_t>(place) = picked;
    if (place + 1 == graph.out_end) return;
    Farthest best = {kPicked, 0};
    for (int64_t point = graph.begin + threadIdx.x; point < graph.end; point += blockDim.x) {
      double sum = 0;
      for (int64_t f = 0; f < problem.x.shape[1]; ++f) {
        const double gap = feature(problem.x, point, f) - feature(problem.x, picked, f);
        sum += knn::unfused_product(gap, gap);
      }
      if (place > graph.out_begin) sum = fmin(sum, distances[point]);
      best.offer({distances[point] = point == picked ? kPicked : sum, static_cast<int32_t>(point)});
    }
    best.join_lanes();
    if (lane == 0) of_warps[place % 2][threadIdx.x / kWarp] = best;
    __syncthreads();
    if (lane < blockDim.x / kWarp) best = of_warps[place % 2][lane];
    best.join_lanes();
    picked = best.point;
  }
}

}  // namespace

void fps(FarthestPoints problem, View distances, Stream stream) {
  const int64_t graphs = problem.graphs.shape[0];
  // About four points for each thread, since a pick also costs every warp two reductions.
  const int64_t warps = ceil_div<int64_t>(problem.x.shape[0], graphs * 4 * kWarp);
  const unsigned threads = warps * kWarp < kMostThreads ? warps * kWarp : kMostThreads;
  launch(sample, graphs, threads, 0, stream, problem, distances.at<double>());
}

}  // namespace hopgt::cuda
