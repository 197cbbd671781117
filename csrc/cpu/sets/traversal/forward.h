// The forward pass over all sets. A `Policy` supplies the kernels for tiles and for blocks, and
// says which rows may use blocks.
#pragma once

#include <optional>

#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/sets/traversal/output.h"
#include "cpu/sets/traversal/tiles.h"

namespace hopgt {

template <class Policy>
Plan plan_for(const SetProblem& problem, int threads) {
  Plan plan(problem, threads);
  if (plan.suits_blocks) plan.block_rows = Policy::rows_for_blocks(problem);
  return plan;
}

template <class Policy>
void forward(const SetProblem& problem, SetOutputs outputs, int threads) {
  const Plan plan = plan_for<Policy>(problem, threads);
  const int64_t sets = problem.sets.counts.numel();
  with_real_type(outputs.z, [&]<class T>(T) {
    for (const View& output : {outputs.z, outputs.result}) prefer_huge_pages<T>(output);
    std::vector<std::optional<PartOutput<T, typename Policy::template Reduction<T>>>> parts(
        plan.parts());
    parallel_for(plan.parts(), threads, [&](int64_t part, int) {
      auto& output = parts[part].emplace(problem, plan, part, outputs);
      visit_pairs<T, typename Policy::template TileForward<T>, typename Policy::BlockForward>(
          problem, plan, part, plan.fixed_owner(part), output);
      output.clear_until(sets);
    });
    for (auto& part : parts) part->merge_borrowed();
    parallel_for(plan.parts(), threads, [&](int64_t share, int) {
      if (plan.split != Plan::Split::kColumns) return parts[share]->finish_until(sets);
      const int64_t first = sets * share / plan.parts(), end = sets * (share + 1) / plan.parts();
      for (int part = 1; part < plan.parts(); ++part)
        parts[0]->merge_copy(*parts[part], first, end);
      parts[0]->finish(first, end);
    });
  });
}

}  // namespace hopgt
