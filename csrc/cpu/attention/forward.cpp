#include <optional>

#include "cpu/attention/block_forward.h"
#include "cpu/attention/tile_forward.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace hopgt {

void attention_forward(const Attention& problem, View z, View softmax, int threads) {
  const Plan plan(problem, threads);
  with_real_type(z, [&]<class T>(T) {
    prefer_huge_pages<T>(z);
    std::vector<std::optional<PartOutput<T>>> outputs(plan.parts());
    parallel_for(plan.parts(), threads, [&](int64_t part, int) {
      auto& output = outputs[part].emplace(problem, plan, part, z, softmax);
      visit_pairs<T, TileForward, blocks::Forward>(problem, plan, part, kAnyOwner, output);
      output.clear_until(problem.sets.counts.numel());
    });
    for (auto& output : outputs) output->merge();
    parallel_for(plan.parts(), threads, [&](int64_t part, int) { outputs[part]->normalise(); });
  });
}

}  // namespace hopgt
