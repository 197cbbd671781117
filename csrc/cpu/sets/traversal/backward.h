// The backward pass. Where parts own rows and have no copies of dk and dv, they pass the columns
// round: in each of as many rounds as parts, each takes the columns of another owner.
#pragma once

#include "cpu/sets/traversal/forward.h"
#include "cpu/sets/traversal/gradients.h"

namespace hopgt {

template <class T>
void clear_share(const View& tensor, int64_t part, int64_t parts) {
  T* data = tensor.at<T>();
  std::fill(data + tensor.numel() * part / parts, data + tensor.numel() * (part + 1) / parts, T{0});
}

template <class T>
void add_share(const View& copy, const View& to, int64_t part, int64_t parts) {
  if (copy.pointer == to.pointer) return;
  const T* source = copy.at<T>();
  T* data = to.at<T>();
  for (int64_t i = to.numel() * part / parts, end = to.numel() * (part + 1) / parts; i < end; ++i)
    data[i] += source[i];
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
  const Saved saved{z, statistics, dz, means_for_blocks(z ? z : dz, dz, plan)};
  with_real_type(dz, [&]<class T>(T) {
    const View dv = grads.v.pointer == grads.k.pointer ? View{} : grads.v;
    const View outputs[] = {grads.q,        grads.k,         dv,          grads.att, grads.type_emb,
                            grads.edge_emb, grads.edge_attr, grads.weight};
    for (const View& grad : outputs) prefer_huge_pages<T>(grad);
    std::vector<std::optional<PartGradients<T>>> parts(plan.parts());
    parallel_for(plan.parts(), threads, [&](int64_t part, int) {
      parts[part].emplace(problem, plan, part, saved, grads);
      for (const View& grad : outputs) clear_share<T>(grad, part, plan.parts());
    });
    const bool in_turn = plan.split == Plan::Split::kRows;
    for (int round = 0; round < (in_turn ? plan.parts() : 1); ++round) {
      parallel_for(plan.parts(), threads, [&](int64_t part, int) {
        const int owner = in_turn ? (part + round) % plan.parts() : plan.fixed_owner(part);
        visit_pairs<T, typename Policy::template TileBackward<T>, typename Policy::BlockBackward>(
            problem, plan, part, owner, *parts[part]);
      });
    }
    parallel_for(in_turn ? 0 : plan.parts(), threads, [&](int64_t share, int) {
      for (const auto& part : parts) {
        add_share<T>(part->all.q, grads.q, share, plan.parts());
        add_share<T>(part->all.k, grads.k, share, plan.parts());
        add_share<T>(part->all.v, dv, share, plan.parts());
      }
    });
    for (auto& part : parts) part->merge();
  });
}

template <class Policy>
constexpr SetKernels kKernelsOf = {forward<Policy>, backward<Policy>};

}  // namespace hopgt
