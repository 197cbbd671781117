// A shortcut for one hop: if a target's edges fit one SIMD vector, their sources are deduplicated
// and sorted in registers.
#pragma once

#include "cpu/simd/select.h"
#include "sets.h"

namespace hopgt {

class FirstHop {
 public:
  // `graph.sources` must be padded.
  HOPGT_INLINE FirstHop(const InEdges& graph, int64_t target) {
    const int64_t* const starts = graph.starts.at<int64_t>() + target;
    sources_ = graph.sources.at<int32_t>() + starts[0];
    if (!(fits_ = starts[1] - starts[0] <= simd::kInts)) return;
    const int degree = static_cast<int>(starts[1] - starts[0]);
    const simd::Ints all = simd::load<simd::Ints>(sources_);
    kept_ = ((1u << degree) - 1) & ~simd::negative(all == static_cast<int32_t>(target));
    for (int edge = 0; edge < degree; ++edge) {
      kept_ &= ~(simd::negative(all == sources_[edge]) & ~1u << edge);
    }
  }

  // Whether `size` and `write` may be used, where a set keeps at most `keep` members.
  bool fits(int64_t keep) const { return fits_ && size() <= keep; }

  int size() const { return std::popcount(kept_); }

  HOPGT_INLINE void write(int32_t* list) const {
    const simd::Ints all = simd::load<simd::Ints>(sources_);
    for (unsigned edges = kept_; edges; edges &= edges - 1) {
      const int32_t node = sources_[std::countr_zero(edges)];
      list[std::popcount(simd::negative(all < node) & kept_)] = node;
    }
  }

 private:
  const int32_t* sources_;
  unsigned kept_ = 0;  // The first edge from each source but the target.
  bool fits_;
};

}  // namespace hopgt
