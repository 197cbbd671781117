// Edge embeddings that are a product, e = edge_attr [E, F] · edge_emb [F, H, D]. They are computed
// for four pairs at a time, and never stored.
#pragma once

#include "cpu/sets/traversal/groups.h"

namespace hopgt {

template <class T>
class EdgeFeatures {
 public:
  explicit EdgeFeatures(const SetInputs& inputs)
      : basis_(inputs.edge_emb),
        features_(inputs.edge_attr.shape[1]),
        width_(inputs.edge_attr ? inputs.att.numel() : 0),
        rows_(2 * kGroup * width_) {}

  // Valid until the next call.
  [[gnu::noinline]] GroupRows<T> embed(GroupRows<T> attr) {
    const GroupRows<T> embeddings = rows(0);
    const Rows<T> basis = basis_;
    for_each_chunk<T, kVectors>(width_, [&, features = features_]<class V, int N>(int64_t at) {
      Chunk<V, N> sums[kGroup] = {};
      for (int64_t f = 0; f < features; ++f) {
        const auto row = Chunk<V, N>::load(basis[f] + at);
        HOPGT_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          for (int i = 0; i < N; ++i) sums[j][i] += attr[j][f] * row[i];
        }
      }
      HOPGT_UNROLL
      for (int j = 0; j < kGroup; ++j) sums[j].store(embeddings[j] + at);
    });
    return embeddings;
  }

  // Where the gradient of a group's embeddings is added.
  GroupRows<T> gradient() { return rows(kGroup); }

  [[gnu::noinline]] void differentiate_attr(GroupRows<T> dattr) {
    const GroupRows<T> upstream = gradient();
    for (int64_t f = 0, features = features_, width = width_; f < features; ++f) {
      const auto add = [&, basis = basis_[f]]<class V>(int64_t at, V* sums) HOPGT_INLINED {
        for (int j = 0; j < kGroup; ++j)
          sums[j] += simd::load<V>(basis + at) * simd::load<V>(upstream[j] + at);
      };
      const PerPair<T> sums = sum_over<T>(0, width, add);
      for (int j = 0; j < kGroup; ++j) dattr[j][f] = sums[j];
    }
  }

  // This one comes last, since it clears that gradient.
  [[gnu::noinline]] void differentiate_basis(GroupRows<T> attr, Rows<T> dbasis) {
    const GroupRows<T> upstream = gradient();
    for_each_chunk<T, kVectors>(width_, [&, features = features_]<class V, int N>(int64_t at) {
      using C = Chunk<V, N>;
      C taken[kGroup];
      HOPGT_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        for (int i = 0; i < N; ++i) taken[j][i] = take<V>(upstream[j] + at + i * C::kStep);
      }
      for (int64_t f = 0; f < features; ++f) {
        C sum = C::load(dbasis[f] + at);
        HOPGT_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          for (int i = 0; i < N; ++i) sum[i] += attr[j][f] * taken[j][i];
        }
        sum.store(dbasis[f] + at);
      }
    });
  }

 private:
  static constexpr int kVectors = simd::kRegisters / 8;

  GroupRows<T> rows(int first) {
    const Rows<T> all(rows_.data(), width_);
    return {all[first], all[first + 1], all[first + 2], all[first + 3]};
  }

  const Rows<T> basis_;
  const int64_t features_, width_;
  Buffer<T> rows_;
};

}  // namespace hopgt
