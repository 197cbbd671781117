#pragma once

#include "cpu/attention/output.h"
#include "cpu/attention/scores.h"

namespace hopgt {

template <class T>
class TileForward {
  using Vector = simd::Vec<T>;

 public:
  TileForward(const Attention& problem, PartOutput<T>& output)
      : problem_(problem),
        output_(output),
        heads_(problem.inputs.v.shape[1]),
        width_(problem.inputs.v.shape[2]) {}

  void add(const Tile& tile) {
    prefetch_rows<T>(tile, problem_.inputs.k);
    prefetch_rows<T>(tile, problem_.inputs.v);
    output_.clear_until(std::ranges::max(tile.segments(), {}, &Segment::set).set + 1);
    for (int64_t head = 0; head < heads_; ++head) {
      compute_scores(problem_, tile, head, score_);
      compute_weights(tile, head);
      if (problem_.labels.seed) {
        draw_dropout(problem_, tile, head, score_);
        for (int i = 0; i < tile.size; ++i) weight_[i] *= score_[i];
      }
      for_each_chunk<T, 4>(
          width_, [&]<class V, int N>(int64_t channel) { add_values<V, N>(tile, head, channel); });
    }
  }

 private:
  // A segment's last vector overhangs the next segment, which then overwrites it.
  void compute_weights(const Tile& tile, int64_t head) {
    for (const Segment segment : tile.segments()) {
      Vector highest = simd::splat<Vector>(kLowest<T>);
      for (int i = segment.begin; i < segment.padded_end(); i += simd::kLanes<T>) {
        const Vector higher = simd::max(simd::load<Vector>(score_ + i), highest);
        highest = in_segment<Vector>(segment, i) ? higher : highest;
      }
      output_.state(segment.set).raise_highest(head, width_, simd::reduce_max(highest));
    }
    for (const Segment segment : tile.segments()) {
      T* softmax = output_.state(segment.set).softmax + 2 * head;
      const T highest = softmax[0];
      Vector sum{};
      for (int i = segment.begin; i < segment.padded_end(); i += simd::kLanes<T>) {
        Vector weight = simd::exp(simd::load<Vector>(score_ + i) - highest);
        weight = in_segment<Vector>(segment, i) ? weight : Vector{};
        simd::store(weight_ + i, weight);
        sum += weight;
      }
      softmax[1] += simd::reduce_sum(sum);
    }
  }

  template <class V, int N>
  void add_values(const Tile& tile, int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    const Rows<T> v(problem_.inputs.v, head, channel);
    for (const Segment segment : tile.segments()) {
      C sums[2] = {};  // Two, to cover the latency of an FMA.
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        HOPGT_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const T* value = v[tile.member[first + j]];
          for (int i = 0; i < N; ++i) sums[j % 2][i] += weight_[first + j] * C::load(value, i);
        }
      }
      T* z = output_.state(segment.set).z + head * width_ + channel;
      for (int i = 0; i < N; ++i) C::add(z, i, sums[0][i] + sums[1][i]);
    }
  }

  const Attention& problem_;
  PartOutput<T>& output_;
  const int64_t heads_, width_;
  alignas(64) T score_[Tile::kCapacity] = {};
  alignas(64) T weight_[Tile::kCapacity];
};

}  // namespace hopgt
