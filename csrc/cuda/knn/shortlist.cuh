// The points that the filter has not ruled out for one query. A whole warp works on a list.
#pragma once

#include "cuda/knn/warps.cuh"

namespace hopgt::cuda::neighbors {

struct alignas(16) Candidate {
  static constexpr double kUnmeasured = -1;

  double distance;
  float estimate;
  int32_t point;  // A row of x.
};

struct Search {
  Problem problem;
  RoundedRows x, y;
  int64_t first_query;
  View lists, sizes;
  knn::Margin margin;
  double scaled_reach;

  HOPGT_SHARED int64_t end_query() const { return first_query + lists.shape[0]; }
  HOPGT_SHARED int64_t parts() const { return lists.shape[1]; }
  HOPGT_SHARED int64_t capacity() const { return lists.shape[2]; }

  __device__ Candidate* list(int64_t query, int64_t part) const {
    return lists.at<Candidate>() + ((query - first_query) * parts() + part) * capacity();
  }

  __device__ int32_t& size(int64_t query, int64_t part) const {
    return *sizes.at<int32_t>(query - first_query, part);
  }
};

// Every lane has the same members. Each method ends with the list visible to all lanes.
struct Shortlist {
  const Search& search;
  int64_t query;
  Candidate* entries;
  int64_t size;

  // Appends those of `count` candidates whose estimate is within `threshold`. They may lie later in
  // the list's own memory.
  __device__ void append(const Candidate* from, int64_t count, float threshold) {
    for (int64_t first = 0; first < count; first += kWarp) {
      const bool exists = first + lane() < count;
      const Candidate entry = exists ? from[first + lane()] : Candidate{};
      const bool is_kept = exists && entry.estimate <= threshold;
      const unsigned kept = __ballot_sync(kAllLanes, is_kept);
      __syncwarp();
      if (is_kept) entries[size + __popc(kept & ((1u << lane()) - 1))] = entry;
      size += __popc(kept);
    }
    __syncwarp();
  }

  // Drops what the margin allows, and gives the threshold for later points.
  __device__ float shrink(int64_t tolerance) {
    if (size < search.problem.count(query)) return FLT_MAX;
    const float norm = sqrtf(search.y.scales.at<float2>()[query].y);
    const float threshold = search.margin.widen(kth_bound(tolerance), norm);
    const int64_t count = size;
    size = 0;
    append(entries, count, threshold);
    return threshold;
  }

  // Keeps the k best by exact distance, in order.
  __device__ void settle() {
    for (int64_t i = lane(); i < size; i += kWarp) {
      if (entries[i].distance != Candidate::kUnmeasured) continue;
      entries[i].distance = search.problem.x.values.dtype == DType::kFloat32
                                ? measure<float>(entries[i].point)
                                : measure<double>(entries[i].point);
    }
    __syncwarp();
    // A bitonic network whose comparators all point one way, so that any size will do.
    for (int64_t half = 1; half < size; half *= 2) {
      order_pairs(half, 2 * half - 1);
      for (int64_t gap = half / 2; gap > 0; gap /= 2) order_pairs(gap, gap);
    }
    size = min(size, search.problem.count(query));
  }

 private:
  // A number with at least k estimates at or below it, by bisection of the bit patterns.
  __device__ float kth_bound(int64_t tolerance) const {
    const int64_t k = search.problem.count(query);
    int low = INT32_MAX, high = 0;
    for (int64_t i = lane(); i < size; i += kWarp) {
      const int bits = max(__float_as_int(entries[i].estimate), 0);
      low = min(low, bits), high = max(high, bits);
    }
    low = __reduce_min_sync(kAllLanes, low), high = __reduce_max_sync(kAllLanes, high);
    for (int64_t below_high = size; below_high > k + tolerance && high - low > 64;) {
      const int middle = low + (high - low) / 2;
      int below = 0;
      for (int64_t i = lane(); i < size; i += kWarp) {
        below += __float_as_int(entries[i].estimate) <= middle;
      }
      below = __reduce_add_sync(kAllLanes, below);
      if (below >= k) {
        high = middle, below_high = below;
      } else {
        low = middle;
      }
    }
    return __int_as_float(high);
  }

  template <class Real>
  __device__ double measure(int64_t point) const {
    const Problem& problem = search.problem;
    const Real *const a = problem.x.values.at<Real>(point), *const b =
                                                                problem.y.values.at<Real>(query);
    double sum = 0;
    if (problem.cosine) {
      for (int64_t f = 0; f < problem.width; ++f) sum += knn::unfused_product<double>(a[f], b[f]);
      return knn::cosine_distance(sum, *search.x.norms.at<double>(point),
                                  *search.y.norms.at<double>(query));
    }
    for (int64_t f = 0; f < problem.width; ++f) {
      const double gap = double{a[f]} - double{b[f]};
      sum += knn::unfused_product(gap, gap);
    }
    return sum;
  }

  // Orders each entry i whose bit `gap` is clear with the entry i ^ flip.
  __device__ void order_pairs(int64_t gap, int64_t flip) const {
    for (int64_t pair = lane();; pair += kWarp) {
      const int64_t i = pair + (pair & -gap), j = i ^ flip;
      if (i >= size) break;
      if (j >= size) continue;
      const Candidate a = entries[i], b = entries[j];
      if (b.distance < a.distance || (b.distance == a.distance && b.point < a.point)) {
        entries[i] = b, entries[j] = a;
      }
    }
    __syncwarp();
  }
};

}  // namespace hopgt::cuda::neighbors
