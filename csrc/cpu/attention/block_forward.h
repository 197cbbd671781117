#pragma once

#include "cpu/attention/blocks.h"
#include "cpu/attention/output.h"

namespace hopgt::blocks {

class Forward {
 public:
  Forward(const Attention& problem, PartOutput<float>& output)
      : problem_(problem), output_(output), scores_(problem) {}

  bool add(const Block& block) {
    if (!scores_.is_finite(block)) return false;
    output_.clear_until(block.rows.back().set + 1);
    for (int64_t head = 0; head < problem_.inputs.v.shape[1]; ++head) {
      scores_.select(block, head);
      for_each_batch(block, [&](std::span<const BlockRow> rows) { add_rows(rows, head); });
    }
    return true;
  }

 private:
  void add_rows(std::span<const BlockRow> rows, int64_t head) {
    const int64_t width = problem_.inputs.v.shape[2];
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
  }

  const Attention& problem_;
  PartOutput<float>& output_;
  Scores scores_;
};

}  // namespace hopgt::blocks
