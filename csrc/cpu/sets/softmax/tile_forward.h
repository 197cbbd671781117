// Attention's forward pass over a tile, which is a list of pairs.
#pragma once

#include "cpu/sets/softmax/state.h"
#include "cpu/sets/softmax/tile_scores.h"

namespace hopgt {

template <class T, class Score>
class TileForward {
 public:
  TileForward(const SetProblem& problem, SoftmaxOutput<T>& output)
      : problem_(problem),
        output_(output),
        heads_(problem.inputs.v.shape[1]),
        width_(problem.inputs.v.shape[2]),
        scores_(problem),
        sums_(heads_ * width_),
        weights_(heads_ * kGroup) {}

  void add(const Tile& tile) {
    scores_.compute(tile);
    output_.clear_until(std::ranges::max(tile.segments(), {}, &Segment::set).set + 1);
    raise_highest(tile);
    scores_.exponentiate(tile, [&](int64_t set) { return output_.state(set).statistics; });
    scores_.with_edge_values(tile, [&](auto edges) {
      with_width<T>(width_, [&](auto width) { add_values<edges>(tile, width); });
    });
  }

 private:
  void raise_highest(const Tile& tile) {
    for (const Segment segment : tile.segments()) {
      const State<T> state = output_.state(segment.set);
      const T *begin = scores_.score(segment.begin), *end = scores_.score(segment.padded_end());
      for (int64_t head = 0, heads = heads_; head < heads; ++head) {
        PerPair<T> highest = simd::splat<PerPair<T>>(kLowest<T>);
        for (const T* group = begin; group < end; group += kGroup * heads)
          highest = simd::max(simd::load<PerPair<T>>(group + kGroup * head), highest);
        output_.reduction.raise_highest(state, head, simd::reduce_max(highest));
      }
    }
  }

  // A segment is summed by itself first, or the rounding of a hub's sums would add up.
  template <bool Edges>
  [[gnu::noinline]] void add_values(const Tile& tile, auto width) {
    const auto v = scores_.values(), rows = scores_.template edges<Edges>();
    const int64_t heads = heads_;
    const bool dropout = static_cast<bool>(problem_.labels.seed);
    T *sums = sums_.data(), *weights = weights_.data();
    for (const Segment segment : tile.segments()) {
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        const GroupRows<T> value = v(first),
                           edge = Edges ? scores_.embeddings(rows(first)) : GroupRows<T>{};
        const T *score = scores_.score(first), *factor = dropout ? scores_.factor(first) : nullptr;
        for (int64_t head = 0; head < heads; ++head) {
          simd::add_to(weights + kGroup * head, simd::load<PerPair<T>>(score + kGroup * head));
          T weight[kGroup];
          for (int j = 0; j < kGroup; ++j) weight[j] = score[kGroup * head + j];
          if (dropout) {
            for (int j = 0; j < kGroup; ++j) weight[j] *= factor[kGroup * head + j];
          }
          for_each_vector<T>(head, width, [&]<class V>(int64_t at) HOPGT_INLINED {
            V sum = weight[0] * simd::load<V>(value[0] + at);
            for (int j = 1; j < kGroup; ++j) sum += weight[j] * simd::load<V>(value[j] + at);
            for (int j = 0; Edges && j < kGroup; ++j)
              sum += weight[j] * simd::load<V>(edge[j] + at);
            simd::add_to(sums + at, sum);
          });
        }
      }
      const State<T> state = output_.state(segment.set);
      for (int64_t head = 0; head < heads; ++head) {
        state.statistics[2 * head + 1] +=
            simd::reduce_sum(take<PerPair<T>>(weights + kGroup * head));
        for_each_vector<T>(head, width, [&]<class V>(int64_t at) HOPGT_INLINED {
          simd::add_to(state.z + at, take<V>(sums + at));
        });
      }
    }
  }

  const SetProblem& problem_;
  SoftmaxOutput<T>& output_;
  const int64_t heads_, width_;
  TileScores<T, Score> scores_;
  Buffer<T> sums_, weights_;  // Of the current segment.
};

}  // namespace hopgt
