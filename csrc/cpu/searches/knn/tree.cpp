#include "cpu/searches/knn/tree.h"

#include "cpu/parallel.h"

namespace hopgt::knn {
namespace {

constexpr double kFar = kInfinity<double>;

// A key has the coordinate that a point is being sorted by, rounded, above the point's index.
int32_t point_of(int64_t key) { return static_cast<int32_t>(key); }

// std::nth_element, after partitions in vectors have narrowed the range.
void select_nth(int64_t* begin, int64_t* nth, int64_t* end, int64_t* scratch) {
  for (int round = 0; round < 48 && end - begin > 6; ++round) {
    const int64_t a = *begin, b = begin[(end - begin) / 2], c = end[-1];
    const int64_t pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    int64_t *middle = begin, *at = begin, *high = scratch;
    for (; at + kDoubles <= end; at += kDoubles) {
      const Longs keys = load<Longs>(at);
      const unsigned above = at_most(splat<Longs>(pivot), keys);
      middle += store_chosen(middle, keys, above ^ ((1 << kDoubles) - 1));
      high += store_chosen(high, keys, above);
    }
    for (; at < end; ++at) {
      const int64_t key = *middle = *high = *at;
      middle += key < pivot, high += key >= pivot;
    }
    std::copy(scratch, high, middle);
    if (middle == nth) return;
    (middle < nth ? begin : end) = middle;
  }
  std::nth_element(begin, nth, end);
}

template <class Body>
void for_each_index(int64_t size, int threads, Body body) {
  constexpr int64_t kRun = 4096;
  parallel_for(ceil_div(size, kRun), threads, [&](int64_t run, int) {
    for (int64_t i = run * kRun; i < std::min(size, (run + 1) * kRun); ++i) body(i);
  });
}

// Puts the `half` lowest of the points, along their widest feature, first. Equal points stay in
// order of index, so that a search among duplicates can stop early.
void split(const double* positions, int64_t width, int64_t* keys, int64_t size, int64_t half,
           int64_t* scratch) {
  const auto coordinate = [&](int64_t i, int f) {
    return positions[point_of(keys[i]) * width + f];
  };
  int widest = 0;
  double extent = -1;
  for (int f = 0; f < width; ++f) {
    double low = kFar, high = -kFar;
    for (int64_t i = 0; i < size; i += 1 + size / 16) {
      low = std::min(low, coordinate(i, f)), high = std::max(high, coordinate(i, f));
    }
    if (high - low > extent) widest = f, extent = high - low;
  }
  if (width == 0) return;
  // Measured from a point of the box, float32 tells its points apart at any scale and offset.
  const double origin = coordinate(size / 2, widest), scale = extent > 0x1p-1000 ? 1 / extent : 1;
  for (int64_t i = 0; i < size; ++i) {
    const int32_t bits =
        std::bit_cast<int32_t>(static_cast<float>((coordinate(i, widest) - origin) * scale));
    keys[i] = int64_t{bits < 0 ? bits ^ INT32_MAX : bits} << 32 | point_of(keys[i]);
  }
  select_nth(keys, keys + half, keys + size, scratch);
}

}  // namespace

Tree::Tree(const Graph& graph, std::span<const int32_t> ids, int threads)
    : width_(graph.problem.width) {
  const auto positions = allocate<double>(graph.points * width_);
  for_each_index(ids.size(), threads, [&](int64_t i) {
    graph.position(Side::kPoints, ids[i], positions.get() + ids[i] * width_);
  });
  const int64_t points = ids.size(), leaves = ceil_div(points, kLeaf);
  const auto keys = allocate<int64_t>(points), scratch = allocate<int64_t>(points);
  std::ranges::copy(ids, keys.get());
  for (int64_t span = kLeaf * std::bit_ceil<uint64_t>(leaves); span > kLeaf; span /= 2) {
    const int64_t task_size = std::max<int64_t>(span, 2048);
    parallel_for(ceil_div(points, task_size), threads, [&](int64_t task, int) {
      const int64_t end = std::min(points, (task + 1) * task_size);
      for (int64_t begin = task * task_size; begin + span / 2 < end; begin += span) {
        split(positions.get(), width_, &keys[begin], std::min(span, end - begin), span / 2,
              &scratch[begin]);
      }
    });
  }
  order_ = allocate<int64_t>(leaves * kLeaf);
  coordinates_ = allocate<Doubles>(leaves * width_ * kLeaf / kDoubles);
  for_each_index(leaves * kLeaf, threads, [&](int64_t place) {
    order_[place] = place < points ? point_of(keys[place]) : INT64_MAX;
    for (int f = 0; f < width_; ++f) {
      // NaN is never near.
      stored(place, f) = place < points ? positions[order_[place] * width_ + f] : std::nan("");
    }
  });
  build_levels(points);
}

double& Tree::stored(int64_t place, int64_t f) const {
  auto* const values = reinterpret_cast<double*>(coordinates_.get());
  return values[(place / kLeaf * width_ + f) * kLeaf + place % kLeaf];
}

void Tree::build_levels(int64_t points) {
  for (int64_t children = points, group = kLeaf;; group = kFanOut) {
    const int64_t boxes = ceil_div(children, group), padded = round_up(boxes, kFanOut);
    Level level{std::vector<double>(padded * width_ * 2, kFar), std::vector<int64_t>(padded)};
    const Level* const below = levels_.empty() ? nullptr : &levels_.back();
    for (int64_t box = 0; box < boxes; ++box) {
      const int64_t begin = box * group, end = std::min(children, begin + group);
      const int64_t* const firsts = below ? below->first_points.data() : order_.get();
      level.first_points[box] = *std::min_element(firsts + begin, firsts + end);
      for (int f = 0; f < width_; ++f) {
        double low = kFar, high = -kFar;
        for (int64_t child = begin; child < end; ++child) {
          const double* const of = below ? &below->bounds[low_at(child, f)] : &stored(child, f);
          low = std::min(low, of[0]);
          high = std::max(high, of[below ? kFanOut : 0]);
        }
        level.bounds[low_at(box, f)] = low;
        level.bounds[low_at(box, f) + kFanOut] = high;
      }
    }
    levels_.push_back(std::move(level));
    if (boxes <= kFanOut) return;
    children = boxes;
  }
}

}  // namespace hopgt::knn
