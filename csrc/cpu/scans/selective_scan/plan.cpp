#include "cpu/scans/selective_scan/plan.h"

#include <cstdlib>
#include <numeric>

#include "cpu/route_log.h"

namespace hopgt {

// A thread is only worth starting for this many updates of a vector of states, about 10 us.
constexpr int64_t kWorkPerThread = 4096;

ScanTensors with_groups(ScanTensors tensors) {
  for (View* x : {&tensors.B, &tensors.C}) {
    if (x->rank != 3) continue;
    const auto &shape = x->shape, &stride = x->stride;
    *x = {x->pointer,
          x->dtype,
          4,
          {shape[0], 1, shape[1], shape[2]},
          {stride[0], 0, stride[1], stride[2]}};
  }
  return tensors;
}

ScanPlan::ScanPlan(const ScanTensors& inputs, const View& cu_seqlens, bool softplus, bool reverse,
                   int lanes, int most_threads)
    : inputs(inputs),
      packed(inputs.u, cu_seqlens, reverse),
      softplus(softplus),
      states(inputs.A.shape[1]) {
  groups = inputs.B.rank == 4 ? inputs.B.shape[1] : inputs.C.rank == 4 ? inputs.C.shape[1] : 1;
  const int64_t width = inputs.u.shape[1] / groups, per_group = ceil_div<int64_t>(width, lanes);
  const int64_t work = packed.steps() * groups * per_group * (states + 4);
  threads = std::clamp<int64_t>(work / kWorkPerThread, 1, most_threads);

  // Splitting between sequences is free, so it comes first. Splitting channels needs a partial
  // gradient of B and C for each slab. Splitting a sequence needs an extra pass, so it comes last.
  const int64_t parts = threads / std::gcd<int64_t>(threads, groups);
  slabs_per_group = 1;
  if (!cut_into(parts)) {
    slabs_per_group = std::min(parts, per_group);
    while (parts % slabs_per_group) --slabs_per_group;
    cut_into(parts / slabs_per_group);
  }
  if (slabs_per_group > 1) log_route("split channels");
  for (int64_t cut = 1; cut < spans(); ++cut)
    log_route(splits_sequence(cut) ? "split time" : "split sequences");

  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t i = 0; i < per_group; ++i) {
      blocks.push_back(channels_of(i, width, lanes));
      blocks.back().first += group * width;
    }
    const auto edge = [&](int64_t i) {
      return group * per_group + i * per_group / slabs_per_group;
    };
    for (int64_t i = 0; i < slabs_per_group; ++i) slabs.push_back({group, i, edge(i), edge(i + 1)});
  }
}

// Returns whether every cut found the end of a sequence nearby.
bool ScanPlan::cut_into(int64_t count) {
  const int64_t steps = packed.steps(), slack = steps / count / 8;
  bool between_sequences = true;
  cuts.assign(1, 0);
  for (int64_t i = 1; i < count; ++i) {
    const int64_t even = steps * i / count;
    const auto [begin, end] = packed.sequence_at(even);
    int64_t cut = even - begin < end - even ? begin : end;
    if (std::abs(cut - even) > slack) {
      cut = even / packed.period() * packed.period();
      between_sequences = false;
    }
    if (cuts.back() < cut && cut < steps) cuts.push_back(cut);
  }
  cuts.push_back(steps);
  return between_sequences;
}

}  // namespace hopgt
