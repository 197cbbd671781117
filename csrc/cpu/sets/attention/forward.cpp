#include <optional>

#include "cpu/sets/attention/block_forward.h"
#include "cpu/sets/attention/tile_forward.h"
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
      visit_pairs<T, TileForward, blocks::Forward>(problem, plan, part, plan.fixed_owner(part),
                                                   output);
      output.clear_until(problem.sets.counts.numel());
    });
    for (auto& output : outputs) output->merge_borrowed();
    parallel_for(plan.parts(), threads, [&](int64_t share, int) {
      const int64_t sets = problem.sets.counts.numel();
      const int64_t first = sets * share / plan.parts(), end = sets * (share + 1) / plan.parts();
      for (int part = 1; plan.split == Plan::Split::kColumns && part < plan.parts(); ++part)
        outputs[0]->merge_copy(*outputs[part], first, end);
      outputs[0]->normalise(first, end);
    });
  });
}

}  // namespace hopgt
