#pragma once

#include "cpu/attention/blocks.h"
#include "cpu/attention/output.h"

namespace hopgt::blocks {

class Forward {
 public:
  Forward(const Attention& problem, PartOutput<float>& output)
      : problem_(problem),
        output_(output),
        width_(problem.inputs.v.shape[2]),
        scores_(problem),
        values_(width_, kColumns) {}

  bool add(const Block& block) {
    if (!scores_.is_finite(block)) return false;
    output_.clear_until(block.rows.back().set + 1);
    for (int64_t head = 0; head < problem_.inputs.v.shape[1]; ++head) {
      scores_.select(block, head);
      scores_.transpose(problem_.inputs.v, values_, whole_vectors(width_));
      for_each_batch(block, [&](std::span<const BlockRow> rows) { add_rows(rows, head); });
    }
    return true;
  }

 private:
  void add_rows(std::span<const BlockRow> rows, int64_t head) {
    const int64_t width = width_;
    const int count = static_cast<int>(rows.size());
    const Rows<float> weight(scores_.score.first, kColumns);
    State<float> states[kRows];
    scores_.compute(rows);
    for (int row = 0; row < count; ++row) {
      Vector highest = simd::splat<Vector>(kLowest<float>);
      for (int column = 0; column < kColumns; column += kLanes) {
        highest = simd::max(simd::load<Vector>(weight[row] + column), highest);
      }
      states[row] = output_.state(rows[row].set);
      states[row].raise_highest(head, width, simd::reduce_max(highest));
    }
    for (int row = 0; row < count; ++row) {
      const float highest = states[row].softmax[2 * head];
      Vector sum{};
      for (int column = 0; column < kColumns; column += kLanes) {
        Vector value = simd::exp(simd::load<Vector>(weight[row] + column) - highest);
        sum += value;
        if (problem_.labels.seed) value *= scores_.dropout_factor(rows[row], column);
        simd::store(weight[row] + column, value);
      }
      states[row].softmax[2 * head + 1] += simd::reduce_sum(sum);
    }
    add_product(
        count, kColumns,
        [weight](int row, int64_t column) { return weight.first[row * kColumns + column]; },
        scores_.columns(problem_.inputs.v), width,
        [&](int row) { return states[row].z + head * width; });
    sum_over_columns(
        count, width,
        [weight, values = values_.first](int row, int64_t channel, int column) {
          return simd::load<Vector>(weight.first + row * kColumns + column) *
                 simd::load<Vector>(values + channel * kColumns + column);
        },
        [&states, first = head * width](int row, int64_t channel, auto sum) {
          simd::add_to(states[row].z + first + channel, sum);
        });
  }

  const Attention& problem_;
  PartOutput<float>& output_;
  const int64_t width_;
  Scores scores_;
  Matrix values_;
};

}  // namespace hopgt::blocks
