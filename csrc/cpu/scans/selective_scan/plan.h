// How a scan is split between threads. A task is one span (a range of time steps) of one slab (a
// range of channels). A cut is the boundary between two spans.
#pragma once

#include <limits>
#include <vector>

#include "cpu/scans/selective_scan/selective_scan.h"
#include "cpu/scans/sequences/packed_sequences.h"

namespace hopgt {

// A block is the channels of one vector, and a slab the blocks [begin, end) of one group.
struct Slab {
  int64_t group, rank_in_group, begin, end;
};

// Gives a B or C of [b, n, L] its one group, which is the only form that the rest knows.
ScanTensors with_groups(ScanTensors tensors);

struct ScanPlan {
  ScanPlan(const ScanTensors& inputs, const View& cu_seqlens, bool softplus, bool reverse,
           int lanes, int threads);

  int64_t spans() const { return cuts.size() - 1; }
  Interval span(int64_t index) const { return {cuts[index], cuts[index + 1]}; }
  bool splits_sequence(int64_t cut) const {
    return cuts[cut] < packed.steps() && packed.sequence_at(cuts[cut]).begin < cuts[cut];
  }

  template <class Body>
  void for_each_task(Body body) const {
    parallel_for(spans() * slabs.size(), threads,
                 [&](int64_t task, int) { body(task / slabs.size(), slabs[task % slabs.size()]); });
  }

  const ScanTensors& inputs;
  const PackedSequences packed;
  const bool softplus;
  const int64_t states;
  int threads;
  int64_t groups, slabs_per_group;
  std::vector<Channels> blocks;
  std::vector<Slab> slabs;
  // A cut inside a sequence is a multiple of kChunk, so that backward finds a checkpoint there.
  std::vector<int64_t> cuts;

 private:
  bool cut_into(int64_t count);
};

// The values at cuts inside sequences: the state in forward, and its gradient in backward. A first
// pass scans each span from zero. The scan is linear, so `chain` can then add the decayed value of
// the span before.
template <class V>
class Carries {
 public:
  explicit Carries(const ScanPlan& plan)
      : states_(plan.states),
        per_cut_(plan.blocks.size() * states_),
        values_(plan.cuts.size() * per_cut_),
        log_decays_(values_.size()) {}

  V* value(int64_t cut, int64_t block) { return values_.data() + cut * per_cut_ + block * states_; }
  // To the base 2.
  V* log_decay(int64_t cut, int64_t block) {
    return log_decays_.data() + cut * per_cut_ + block * states_;
  }

  // A span's decay can leave the range of floats while its product with the state does not, as when
  // the state is zero. So it is applied in three factors, each finite and above zero.
  void chain(int64_t from_cut, int64_t to_cut) {
    const V limit = simd::splat<V>(std::numeric_limits<simd::Scalar<V>>::max_exponent - 3);
    const V *from = value(from_cut, 0), *log_decays = log_decay(to_cut, 0);
    for (int64_t i = 0; i < per_cut_; ++i) {
      const V third = simd::exp2(simd::min(limit, simd::max(-limit, log_decays[i] / 3)));
      value(to_cut, 0)[i] += from[i] * third * third * third;
    }
  }

 private:
  int64_t states_, per_cut_;
  std::vector<V> values_, log_decays_;
};

}  // namespace hopgt
