// The backward pass over all sets. If threads split the sets and have no copies of dk and dv, each
// owns stripes of the nodes. The stripes rotate, one round per thread, so no two threads write one
// gradient row.
#pragma once

#include "cpu/sets/traversal/forward.h"
#include "cpu/sets/traversal/gradients.h"

namespace hopgt {

template <class T>
std::span<T> share_of(std::span<T> values, int64_t share, int64_t shares) {
  const int64_t size = std::ssize(values), first = size * share / shares;
  return values.subspan(first, size * (share + 1) / shares - first);
}

// Keeps rows with inf or NaN in z or dz out of blocks, where they would pass it on to non-members.
inline std::vector<float> means_for_blocks(const View& z, const View& dz, Plan& plan) {
  const int64_t per_row = dz.shape[1] * dz.shape[2], width = dz.shape[3];
  std::vector<float> means(plan.block_rows.size() * per_row);
  for (int64_t i = 0; i < std::ssize(means); ++i) {
    for_each_chunk<float, 4>(width, [&]<class V, int N>(int64_t channel) {
      const auto chunk = [&](const View& of) {
        return Chunk<V, N>::load(of.at<float>() + i * width + channel);
      };
      means[i] += simd::reduce_sum(chunk(z).dot(chunk(dz)));
    });
    if (!std::isfinite(means[i])) plan.block_rows[i / per_row] = false;
  }
  return means;
}

template <class Policy>
void backward(const SetProblem& problem, View z, View statistics, View dz, SetInputs grads,
              int threads) {
  Plan plan = plan_for<Policy>(problem, threads);
  plan.choose_copies(problem, threads);
  const Saved saved{z, statistics, dz, means_for_blocks(z ? z : dz, dz, plan)};
  with_real_type(dz, [&]<class T>(T) {
    const View dv = grads.v.pointer == grads.k.pointer ? View{} : grads.v;
    const View outputs[] = {grads.q,        grads.k,         dv,          grads.att, grads.type_emb,
                            grads.edge_emb, grads.edge_attr, grads.weight};
    for (const View& grad : outputs) prefer_huge_pages<T>(grad);
    std::vector<std::optional<PartGradients<T>>> parts(plan.parts());
    for (int part = 0; part < plan.parts(); ++part)
      parts[part].emplace(problem, plan, part, saved, grads);
    parallel_for(plan.parts(), threads, [&](int64_t share, int) {
      const auto clear = [&](std::span<T> values) {
        std::ranges::fill(share_of(values, share, plan.parts()), T{0});
      };
      for (const View& grad : outputs) clear({grad.at<T>(), static_cast<size_t>(grad.numel())});
      for (const auto& part : parts) {
        for (const auto& copy : part->copies) clear(copy.values);
      }
    });
    const bool in_turn = plan.split == Plan::Split::kRows;
    for (int round = 0; round < (in_turn ? plan.parts() : 1); ++round) {
      parallel_for(plan.parts(), threads, [&](int64_t part, int) {
        const int owner = in_turn ? (part + round) % plan.parts() : plan.fixed_owner(part);
        visit_pairs<T, typename Policy::template TileBackward<T>, typename Policy::BlockBackward>(
            problem, plan, part, owner, *parts[part]);
      });
    }
    for (const auto& part : parts) {
      parallel_for(part->copies.empty() ? 0 : plan.parts(), threads, [&](int64_t share, int) {
        for (const auto& copy : part->copies) {
          const std::span<T> from = share_of(copy.values, share, plan.parts());
          T* const to = copy.output + (from.data() - copy.values.data());
          std::transform(from.begin(), from.end(), to, to, std::plus{});
        }
      });
    }
    for (auto& part : parts) part->merge();
  });
}

template <class Policy>
constexpr SetKernels kKernelsOf = {forward<Policy>, backward<Policy>};

}  // namespace hopgt
