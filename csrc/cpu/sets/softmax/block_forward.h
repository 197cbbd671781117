// Attention's forward pass over a block: 64 consecutive nodes and the sets that contain them.
#pragma once

#include "cpu/sets/softmax/block_scores.h"
#include "cpu/sets/softmax/state.h"

namespace hopgt::blocks {

template <class Score>
class Forward {
 public:
  Forward(const SetProblem& problem, SoftmaxOutput<float>& output)
      : problem_(problem),
        output_(output),
        width_(problem.inputs.v.shape[2]),
        scores_(problem),
        values_(width_, kColumns) {}

  bool add(const Block& block) {
    if (!scores_.is_finite(block)) return false;
    output_.clear_until(block.last_set + 1);
    thin_.assign(block.thin);
    for (int64_t head = 0; head < problem_.inputs.v.shape[1]; ++head) {
      scores_.select(block, head);
      if (!block.full.empty()) scores_.transpose(problem_.inputs.v, values_, whole_vectors(width_));
      for_each_batch(block, [&](FullRows batch) { add_full_rows(batch, head); });
      weigh(thin_, head);
      thin_.gather(scores_.score.data(), scores_.columns(problem_.inputs.v), width_,
                   [&](int row) { return z_[row]; });
    }
    return true;
  }

 private:
  // Leaves the weights in place of the scores, and fills z_.
  void weigh(const auto& batch, int64_t head) {
    scores_.compute(batch);
    float* const weight = scores_.score.data();
    const bool dropout = static_cast<bool>(problem_.labels.seed);
    for (int row = 0; row < batch.size(); ++row) {
      const int begin = batch.start(row), end = batch.start(row + 1);
      const State<float> state = output_.state(batch.rows[row].set);
      z_[row] = state.z + head * width_;
      Vector top = simd::splat<Vector>(state.statistics[2 * head]), sum = {};
      for (int at = begin; at < end; at += kLanes)
        top = simd::max(simd::load<Vector>(weight + at), top);
      if (simd::any(top > state.statistics[2 * head]))
        output_.reduction.raise_highest(state, head, simd::reduce_max(top));
      const float highest = state.statistics[2 * head];
      for (int at = begin; at < end; at += kLanes) {
        Vector value = simd::exp(simd::load<Vector>(weight + at) - highest);
        sum += value;
        if (dropout) value *= scores_.dropout_factor(batch, row, at);
        simd::store(weight + at, value);
      }
      state.statistics[2 * head + 1] += simd::reduce_sum(sum);
    }
  }

  void add_full_rows(FullRows batch, int64_t head) {
    weigh(batch, head);
    const int64_t width = width_;
    const int count = batch.size();
    const Rows<float> weight(scores_.score.data(), kColumns);
    add_product(
        count, kColumns,
        [weight](int row, int64_t column) { return weight.first[row * kColumns + column]; },
        scores_.columns(problem_.inputs.v), width, [&](int row) { return z_[row]; });
    sum_over_columns(
        count, width,
        [weight, values = values_.first](int row, int64_t channel, int column) {
          return simd::load<Vector>(weight.first + row * kColumns + column) *
                 simd::load<Vector>(values + channel * kColumns + column);
        },
        [this](int row, int64_t channel, auto sum) { simd::add_to(z_[row] + channel, sum); });
  }

  const SetProblem& problem_;
  SoftmaxOutput<float>& output_;
  const int64_t width_;
  Scores<Score> scores_;
  Matrix values_;
  ThinRows thin_;
  float* z_[Block::kMostRows];  // Of each row of the batch, at the head.
};

}  // namespace hopgt::blocks
