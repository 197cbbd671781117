// Edge embeddings that are a product, e = edge_attr [E, F] · edge_emb [F, H, D]. They are made for
// a group at a time, and never stored.
#pragma once

#include "cpu/attention/groups.h"

namespace hopgt {

template <class T>
class EdgeFeatures {
 public:
  explicit EdgeFeatures(const AttentionInputs& inputs)
      : basis_(inputs.edge_emb),
        features_(inputs.edge_attr.shape[1]),
        width_(inputs.edge_attr ? inputs.att.numel() : 0),
        rows_(2 * kGroup * width_) {}

  // Valid until the next call.
  [[gnu::noinline]] GroupRows<T> embed(GroupRows<T> attr) {
    const GroupRows<T> embeddings = rows(0);
    const Rows<T> basis = basis_;
    for_each_vector<T>(0, width_, [&, features = features_]<class V>(int64_t at) HOPGT_INLINED {
      V sums[kGroup] = {};
      for (int64_t f = 0; f < features; ++f) {
        for (int j = 0; j < kGroup; ++j) sums[j] += attr[j][f] * simd::load<V>(basis[f] + at);
      }
      for (int j = 0; j < kGroup; ++j) simd::store(embeddings[j] + at, sums[j]);
    });
    return embeddings;
  }

  // Where the gradient of a group's embeddings is added.
  GroupRows<T> gradient() { return rows(kGroup); }

  // Passes that gradient on, and clears it.
  [[gnu::noinline]] void differentiate(GroupRows<T> attr, GroupRows<T> dattr, Rows<T> dbasis) {
    const GroupRows<T> upstream = gradient();
    const int64_t width = width_;
    for (int64_t f = 0, features = features_; f < features; ++f) {
      const T *basis = basis_[f], values[] = {attr[0][f], attr[1][f], attr[2][f], attr[3][f]};
      const auto add = [&, to = dbasis[f]]<class V>(int64_t at, V* sums) HOPGT_INLINED {
        V total = -V{};
        for (int j = 0; j < kGroup; ++j) {
          sums[j] += simd::load<V>(basis + at) * simd::load<V>(upstream[j] + at);
          total += values[j] * simd::load<V>(upstream[j] + at);
        }
        simd::add_to(to + at, total);
      };
      const PerPair<T> sums = sum_over<T>(0, width, add);
      for (int j = 0; j < kGroup; ++j) dattr[j][f] = sums[j];
    }
    std::fill_n(upstream[0], kGroup * width, T{0});
  }

 private:
  GroupRows<T> rows(int first) {
    const Rows<T> all(rows_.data(), width_);
    return {all[first], all[first + 1], all[first + 2], all[first + 3]};
  }

  const Rows<T> basis_;
  const int64_t features_, width_;
  Buffer<T> rows_;
};

}  // namespace hopgt
