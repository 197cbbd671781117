// What sum.cpp and extremum.cpp share: a loop over a tile's rows of v and their edges' weights.
#pragma once

#include "cpu/sets/traversal/backward.h"
#include "cpu/sets/traversal/groups.h"

namespace hopgt {

// One member of a segment, for one chunk of channels.
template <class T>
struct Member {
  int64_t node, edge;
  T weight;
};

template <class T>
class Members {
 public:
  static constexpr int kVectors = 4;  // In a chunk.

  explicit Members(const SetProblem& problem)
      : width(problem.inputs.v.shape[2]),
        v(problem.inputs.v),
        weights_(problem.inputs.weight.at<T>()) {}

  // Calls body<V, N>(segment, channel, each) for each segment and chunk, where each(visit) calls
  // visit(member). It prefetches the later members' rows of `ahead`.
  void for_each_chunk_of(const Tile& tile, Rows<T> ahead, auto body) const {
    constexpr int kAhead = 12;
    const auto run = [&]<bool Weighted>(std::bool_constant<Weighted>) HOPGT_INLINED {
      for_each_chunk<T, kVectors>(width, [&]<class V, int N>(int64_t channel) HOPGT_APART {
        const Rows<T> fetched = ahead.from(channel);
        const int32_t* const nodes = tile.member;
        const T* const weights = weights_;
        const int last = tile.size - 1;
        for (const Segment segment : tile.segments()) {
          body.template operator()<V, N>(segment, channel, [&](auto visit) HOPGT_INLINED {
            for (int i = segment.begin; i < segment.end(); ++i) {
              prefetch_row(fetched[std::max(nodes[std::min(i + kAhead, last)], 0)],
                           Chunk<V, N>::kWidth);
              const int64_t edge = Weighted ? tile.edge[i] : 0;
              visit(Member<T>{nodes[i], edge, Weighted ? weights[edge] : 1});
            }
          });
        }
      });
    };
    weights_ ? run(std::true_type{}) : run(std::false_type{});
  }

  const int64_t width;
  const Rows<T> v;

 private:
  const T* const weights_;
};

// Adds a member's share of dv and of its weight's gradient, from that of its weighted values.
template <class T, class V, int N>
HOPGT_INLINE void differentiate_member(const Member<T>& member, const Chunk<V, N>& gradient,
                                       Rows<T> v, Rows<T> dv, T* dweight) {
  using C = Chunk<V, N>;
  if (dweight) dweight[member.edge] += simd::reduce_sum(gradient.dot(C::load(v[member.node])));
  for (int i = 0; i < N; ++i) C::add(dv[member.node], i, member.weight * gradient[i]);
}

}  // namespace hopgt
