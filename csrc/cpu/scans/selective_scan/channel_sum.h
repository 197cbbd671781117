// Sums the gradients of B and C over the channels, in a fixed order.
#pragma once

#include <memory>

#include "cpu/scans/selective_scan/plan.h"
#include "cpu/simd/shuffles.h"

namespace hopgt {

// A worker's terms of the gradient of B or C lie at [state * kTermStride + step]. The odd stride
// spreads the states over the sets of the cache.
constexpr int kTermStride = kChunk + 1;

// The gradient of a [b, groups, n, L]: a sum over a group's channels. Each slab has its own part,
// and the parts are added in order. It does nothing for a [d, n].
template <class V>
class ChannelSum {
 public:
  ChannelSum(const ScanPlan& plan, const View& grad)
      : plan_(plan),
        grad_(grad),
        vectors_(grad.rank == 4 ? ceil_div<int64_t>(plan.states, simd::kSize<V>) : 0),
        per_slab_(plan.slabs_per_group > 1 ? vectors_ * plan.packed.steps() : 0),
        parts_(new V[plan.slabs.size() * per_slab_]) {}

  // Takes the terms of a chunk, and leaves zeros.
  void take(const Chunk& chunk, const Slab& slab, V* terms) {
    for (int64_t i = 0; i < vectors_; ++i, terms += simd::kSize<V> * kTermStride) {
      V tile[kChunk];
      V* sums = per_slab_ ? part(slab.group, slab.rank_in_group, i) + chunk.start : tile;
      for (int t = 0; t < chunk.steps; ++t) sums[t] = simd::sum_each(terms + t, kTermStride);
      std::fill_n(terms, simd::kSize<V> * kTermStride, V{});
      if (!per_slab_) store_chunk(chunk, slab.group, i, tile);
    }
  }

  void store() {
    if (!per_slab_) return;
    constexpr int64_t kSteps = 32 * kChunk;
    const int64_t steps = plan_.packed.steps();
    parallel_for(ceil_div(steps, kSteps), plan_.threads, [&](int64_t task, int) {
      const Interval positions = {task * kSteps, std::min(steps, (task + 1) * kSteps)};
      for_each_chunk(plan_.packed, positions, false, [&](const Chunk& chunk, const Chunk&) {
        for (int64_t group = 0; group < plan_.groups; ++group) {
          for (int64_t i = 0; i < vectors_; ++i) {
            V* total = part(group, 0, i) + chunk.start;
            for (int64_t slab = 1; slab < plan_.slabs_per_group; ++slab) {
              for (int t = 0; t < chunk.steps; ++t)
                total[t] += part(group, slab, i)[chunk.start + t];
            }
            store_chunk(chunk, group, i, total);
          }
        }
      });
    });
  }

 private:
  V* part(int64_t group, int64_t slab, int64_t vector) {
    return &parts_[(group * plan_.slabs_per_group + slab) * per_slab_ +
                   vector * plan_.packed.steps()];
  }

  void store_chunk(const Chunk& chunk, int64_t group, int64_t vector, const V* tile) const {
    chunk.store(grad_, channels_of(vector, plan_.states, simd::kSize<V>), tile,
                group * grad_.stride[1]);
  }

  const ScanPlan& plan_;
  const View& grad_;
  int64_t vectors_, per_slab_;
  std::unique_ptr<V[]> parts_;
};

}  // namespace hopgt
