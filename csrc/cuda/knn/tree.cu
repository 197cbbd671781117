// KNN in few dimensions: a tree of boxes over the points in Hilbert order, and a warp for each
// query. The distance to a box is computed with the same roundings as that to a point, so it never
// exceeds the distance to a point inside.
#include "cuda/knn/warps.cuh"

namespace hopgt::cuda {
namespace {

using namespace neighbors;

constexpr int kWidest = 8, kMostNeighbors = 256, kMostLevels = 6;

// Level -1 is the points.
__device__ int64_t boxes_in(int level, int64_t points) {
  return ((points - 1) >> 5 * (level + 1)) + 1;
}

__device__ int64_t level_start(int level, int64_t points) {
  int64_t start = 0;
  for (int below = 0; below < level; ++below) start += boxes_in(below, points);
  return start;
}

__device__ int top_level(int64_t points) {
  int level = 0;
  while (boxes_in(level, points) > kWarp) ++level;
  return level;
}

// A cell's place on the Hilbert curve (Skilling, 2004). The curve never jumps, so the box around
// a run of points is small. It overwrites `cell`.
__device__ int64_t hilbert_index(int32_t* cell, int width, int bits) {
  int64_t index = 0;
  for (int bit = bits - 1; bit >= 0; --bit) {
    const int32_t finer = (1 << bit) - 1;
    for (int f = 0; f < width; ++f) {
      const int32_t is_upper = cell[f] >> bit & 1;
      index = 2 * index + (is_upper ^ (index & 1));  // Decodes the Gray code.
      // Within this half, the curve is mirrored or has two axes swapped.
      const int32_t swapped = is_upper ? 0 : (cell[0] ^ cell[f]) & finer;
      cell[0] ^= is_upper ? finer : swapped;
      cell[f] ^= swapped;
    }
  }
  return index;
}

// Coordinates are squashed around a graph's typical point, so that outliers cost no resolution.
__global__ void find_keys(const __grid_constant__ Problem problem, View keys) {
  const int64_t row = thread_index(), graphs = problem.segments.shape[0];
  if (row >= keys.shape[0]) return;
  const int64_t graph = graph_of_point(problem, row);
  const Segment segment = problem.segment(graph);
  const int width = static_cast<int>(problem.width);
  const int bits = min((30 + __clz(static_cast<int>(graphs))) / width, 30);
  // Points of graphs that have no queries keep their places between the others.
  const int64_t run = 2 * graph + (row >= segment.x_begin) + (row >= segment.x_end);
  int64_t key = run << bits * width;
  if (run % 2) {
    const auto sampled = [&](int sample, int f) {
      return feature(problem.x.values,
                     segment.x_begin + knn::sampled_point(sample, segment.points()), f);
    };
    const auto centre = [&](int f) {
      return knn::typical_value([&](int i) { return sampled(i, f); });
    };
    double spread = 0;
    for (int f = 0; f < width; ++f) {
      const double middle = centre(f);
      spread =
          fmax(spread, knn::typical_value([&](int i) { return fabs(sampled(i, f) - middle); }));
    }
    if (spread == 0) spread = problem.magnitude;
    int32_t cell[kWidest];
    for (int f = 0; f < width; ++f) {
      const double offset = feature(problem.x.values, row, f) - centre(f);
      const double share = fmin(fmax(0.5 + 0.5 * offset / (fabs(offset) + 4 * spread), 0.0), 1.0);
      cell[f] = static_cast<int32_t>(share * ((1 << bits) - 1));
    }
    key |= hilbert_index(cell, width, bits);
  }
  *keys.at<int64_t>(row) = key;
}

// One column of a box. For a leaf it also gathers the coordinates.
__device__ void enclose(const Problem& problem, const BoxTree& tree, int level, int64_t task) {
  const int64_t points = tree.order.shape[0], box = task / problem.width, f = task % problem.width;
  const int64_t below = level_start(level - 1, points),
                end = min(boxes_in(level - 1, points), (box + 1) * kWarp);
  double low = INFINITY, high = -INFINITY;
  int32_t first = INT32_MAX;
  for (int64_t child = box * kWarp; child < end; ++child) {
    if (level == 0) {
      const int64_t point = *tree.order.at<int64_t>(child);
      const double value = *tree.coordinates.at<double>(f, child) =
          feature(problem.x.values, point, f);
      low = fmin(low, value), high = fmax(high, value),
      first = min(first, static_cast<int32_t>(point));
    } else {
      low = fmin(low, *tree.bounds.at<double>(f, below + child, 0));
      high = fmax(high, *tree.bounds.at<double>(f, below + child, 1));
      first = min(first, *tree.firsts.at<int32_t>(below + child));
    }
  }
  const int64_t place = level_start(level, points) + box;
  *tree.bounds.at<double>(f, place, 0) = low, *tree.bounds.at<double>(f, place, 1) = high;
  if (f == 0) *tree.firsts.at<int32_t>(place) = first;
}

__global__ void build_leaves(const __grid_constant__ Problem problem,
                             const __grid_constant__ BoxTree tree) {
  if (thread_index() < boxes_in(0, tree.order.shape[0]) * problem.width)
    enclose(problem, tree, 0, thread_index());
}

// One block, since there is a box for every thousand points.
__global__ __launch_bounds__(512) void build_levels(const __grid_constant__ Problem problem,
                                                    const __grid_constant__ BoxTree tree) {
  const int64_t points = tree.order.shape[0];
  for (int level = 1; level <= top_level(points); ++level) {
    for (int64_t task = threadIdx.x; task < boxes_in(level, points) * problem.width;
         task += blockDim.x) {
      enclose(problem, tree, level, task);
    }
    __syncthreads();
  }
}

struct Neighbor {
  double distance;
  int32_t point;

  __device__ bool operator<(const Neighbor& other) const {
    return distance < other.distance || (distance == other.distance && point < other.point);
  }
};

// A warp's shared memory.
struct Walk {
  Neighbor best[kMostNeighbors];  // In order.
  double position[kWidest];
  // For the open children on each level, a lane each. A visited one has the distance NaN.
  Neighbor bounds[kMostLevels][kWarp];
  int32_t turns[kMostLevels][kWarp];  // The child with the lowest is visited next.

  __device__ void insert(Neighbor point, int k) {
    for (int first = (k - 1) / kWarp * kWarp; first >= 0; first -= kWarp) {
      const int rank = first + lane();
      const bool moves = rank < k && point < best[rank];
      const Neighbor entry = moves && rank > 0 && point < best[rank - 1] ? best[rank - 1] : point;
      __syncwarp();
      if (moves) best[rank] = entry;
    }
    __syncwarp();
  }
};

__global__ __launch_bounds__(kThreads) void search(const __grid_constant__ Problem problem,
                                                   const __grid_constant__ BoxTree tree) {
  __shared__ Walk walks[kWarps];
  Walk& walk = walks[threadIdx.x / kWarp];
  if (warp_index() >= problem.counts.shape[0]) return;
  // In the tree's order, a block's queries read the same leaves.
  const int64_t query = problem.is_self ? *tree.order.at<int64_t>(warp_index()) : warp_index();
  const int k = static_cast<int>(problem.count(query));
  if (k == 0) return;
  const Segment segment = problem.segment(graph_of_query(problem, query));
  const int64_t points = tree.order.shape[0];
  if (lane() < problem.width) walk.position[lane()] = feature(problem.y.values, query, lane());
  for (int rank = lane(); rank < k; rank += kWarp)
    walk.best[rank] = {problem.reach, problem.index_at_reach()};
  __syncwarp();

  // The least that a lane's child of `parent` can rank. A child of a leaf is a point.
  const auto bound_of_child = [&](int level, int64_t parent) -> Neighbor {
    const int64_t child = parent * kWarp + lane(), shift = 5 * (level + 1);
    if (child << shift >= segment.x_end || (child + 1) << shift <= segment.x_begin) return {NAN, 0};
    const int64_t box = level_start(level, points) + child;
    double sum = 0, to_centre = 0;
    for (int f = 0; f < problem.width; ++f) {
      const double own = walk.position[f];
      double gap;
      if (level < 0) {
        gap = __ldg(tree.coordinates.at<double>(f, child)) - own;
      } else {
        const auto [low, high] = __ldg(reinterpret_cast<double2*>(tree.bounds.at<double>(f, box)));
        const double offset = low / 2 + high / 2 - own;
        gap = fmax(fmax(low - own, own - high), 0.0);
        to_centre += offset * offset;
      }
      sum += knn::unfused_product(gap, gap);
    }
    // The nearest box goes first. Several may hold the query, and then the one centred on it most
    // likely holds its neighbours. The leading bits are enough to order them.
    if (level >= 0) {
      const int64_t bits = __double_as_longlong(sum + to_centre / 1000);
      walk.turns[level][lane()] = (static_cast<int32_t>(bits >> 32) & -kWarp) | lane();
    }
    return {sum, level < 0 ? static_cast<int32_t>(*tree.order.at<int64_t>(child))
                           : *tree.firsts.at<int32_t>(box)};
  };
  const int top = top_level(points);
  int64_t parent = 0;
  walk.bounds[top][lane()] = bound_of_child(top, 0);
  for (int level = top; level <= top;) {
    Neighbor& own = walk.bounds[level][lane()];
    const int key = walk.turns[level][lane()];
    const int nearest = __reduce_min_sync(kAllLanes, own < walk.best[k - 1] ? key : INT32_MAX);
    if (nearest == INT32_MAX) {
      ++level, parent /= kWarp;
      continue;
    }
    if (nearest == key) own.distance = NAN;
    const int64_t box = parent * kWarp + nearest % kWarp;
    const Neighbor child = bound_of_child(level - 1, box);
    if (level > 0) {
      parent = box;
      walk.bounds[--level][lane()] = child;
      continue;
    }
    bool is_new = !(problem.skip_self && child.point == query);
    while (const unsigned lanes = __ballot_sync(kAllLanes, is_new && child < walk.best[k - 1])) {
      const int from = __ffs(lanes) - 1;
      is_new &= lane() != from;
      walk.insert(
          {__shfl_sync(kAllLanes, child.distance, from), __shfl_sync(kAllLanes, child.point, from)},
          k);
    }
  }
  write_edges(problem, query, walk.best, k);
}

}  // namespace

void knn_curve(knn::Problem problem, View keys, Stream stream) {
  launch(find_keys, blocks_for_threads(keys.shape[0]), kThreads, 0, stream, problem, keys);
}

void knn_tree(knn::Problem problem, BoxTree tree, Stream stream) {
  const int64_t leaves = ceil_div<int64_t>(tree.order.shape[0], kWarp);
  launch(build_leaves, blocks_for_threads(leaves * problem.width), kThreads, 0, stream, problem,
         tree);
  launch(build_levels, 1, 512, 0, stream, problem, tree);
  launch(search, blocks_for(problem.counts.shape[0]), kThreads, 0, stream, problem, tree);
}

}  // namespace hopgt::cuda
