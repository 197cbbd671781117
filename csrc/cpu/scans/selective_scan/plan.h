// How a scan is shared between threads: spans of the timeline times slabs of the channels.
#pragma once

#include <vector>

#include "cpu/scans/selective_scan/selective_scan.h"
#include "cpu/scans/sequences/timeline.h"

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
    return cuts[cut] < timeline.steps() && timeline.sequence_at(cuts[cut]).begin < cuts[cut];
  }

  template <class Body>
  void for_each_task(Body body) const {
    parallel_for(spans() * slabs.size(), threads,
                 [&](int64_t task, int) { body(task / slabs.size(), slabs[task % slabs.size()]); });
  }

  const ScanTensors& inputs;
  const Timeline timeline;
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

// What crosses the cuts inside sequences: the state in forward, its gradient in backward. A first
// pass finds what each span hands on if it is handed zero. The scan is linear, so `chain` can then
// add the rest.
template <class V>
class Carries {
 public:
  explicit Carries(const ScanPlan& plan)
      : states_(plan.states),
        per_cut_(plan.blocks.size() * states_),
        values_(plan.cuts.size() * per_cut_),
        decays_(values_.size()) {}

  V* value(int64_t cut, int64_t block) { return values_.data() + cut * per_cut_ + block * states_; }
  V* decay(int64_t cut, int64_t block) { return decays_.data() + cut * per_cut_ + block * states_; }

  void chain(int64_t from_cut, int64_t to_cut) {
    const V *from = value(from_cut, 0), *decays = decay(to_cut, 0);
    for (int64_t i = 0; i < per_cut_; ++i) value(to_cut, 0)[i] += decays[i] * from[i];
  }

 private:
  int64_t states_, per_cut_;
  std::vector<V> values_, decays_;
};

}  // namespace hopgt
