#include "cpu/attention/blocks.h"

namespace hopgt::blocks {

Scores::Scores(const Attention& problem)
    : slope(static_cast<float>(problem.settings.negative_slope)),
      negated_query(kRows, problem.inputs.k.shape[2]),
      score(kRows, kColumns),
      keys(problem.inputs.k.shape[2], kColumns),
      problem_(problem) {}

bool Scores::is_finite(const Block& block) const {
  float zero = 0;  // x - x is NaN for inf and NaN.
  for (const View* tensor : {&problem_.inputs.k, &problem_.inputs.v}) {
    for (int64_t head = 0; head < tensor->shape[1]; ++head) {
      for_each_chunk<float, 4>(tensor->shape[2], [&]<class V, int N>(int64_t channel) {
        const Rows<float> rows(*tensor, head, channel);
        Chunk<V, N> sums = {};
        for (int column = 0; column < kColumns; ++column) {
          const auto x = Chunk<V, N>::load(rows[block.first_column + column]);
          for (int i = 0; i < N; ++i) sums[i] += x[i] - x[i];
        }
        for (int i = 0; i < N; ++i) zero += simd::reduce_sum(sums[i]);
      });
    }
  }
  return zero == 0;
}

void Scores::select(const Block& block, int64_t head) {
  first_column_ = block.first_column;
  head_ = head;
  ahead_.start(block, head, problem_.inputs.k, problem_.inputs.v);
  transpose(problem_.inputs.k, keys);
  if (slope == 0) return;
  const float* att = problem_.inputs.att.at<float>(head);
  for (int column = 0; column < kColumns; column += kLanes) {
    Vector sum = {};
    for (int64_t channel = 0; channel < problem_.inputs.k.shape[2]; ++channel)
      sum += att[channel] * simd::load<Vector>(keys[channel] + column);
    simd::store(of_key_ + column, slope * sum);
  }
}

void Scores::transpose(const View& tensor, Matrix& out, int64_t first_channel) const {
  const Rows<float> from = columns(tensor), to(out.first, kColumns);
  const auto move = [&]<class V, int>(int64_t channel) {
    constexpr int kSize = simd::kSize<V>;
    for (int column = 0; column < kColumns; column += kSize) {
      V square[kSize];
      for (int i = 0; i < kSize; ++i) square[i] = simd::load<V>(from[column + i] + channel);
      simd::transpose(square);
      for (int i = 0; i < kSize; ++i) simd::store(to[channel + i] + column, square[i]);
    }
  };
  for_each_chunk<float, 1>(tensor.shape[2], move, first_channel);
}

void Scores::compute(std::span<const BlockRow> rows) {
  const AttentionInputs& in = problem_.inputs;
  const float* att = in.att.at<float>(head_);
  const int count = static_cast<int>(rows.size());
  float of_query[kRows] = {};
  for_each_chunk<float, 4>(in.q.shape[2], [&]<class V, int N>(int64_t channel) {
    using C = Chunk<V, N>;
    const Rows<float> q(in.q, head_, channel), type_emb(in.type_emb, head_, channel);
    for (int row = 0; row < count; ++row) {
      C query = C::load(q[rows[row].row]);
      V sum{};
      for (int i = 0; i < N; ++i) {
        if (type_emb) query[i] += C::load(type_emb[rows[row].type_pair], i);
        sum += C::load(att + channel, i) * query[i];
        query[i] = -query[i];
      }
      query.store(negated_query[row] + channel);
      of_query[row] += simd::reduce_sum(sum);
    }
  });
  const auto term = [att](int64_t channel, float negated, Vector key) {
    return att[channel] * simd::max(simd::splat<Vector>(negated), key);
  };
  product_by_column(count, negated_query, keys, term, score, ahead_);
  const float gated = 1 - slope;
  for (int row = 0; row < count; ++row) {
    float* scores = score[row];
    const BlockRow current = rows[row];
    for (int column = 0; column < kColumns; column += kLanes) {
      const Vector sum = gated * simd::load<Vector>(scores + column) +
                         simd::load<Vector>(of_key_ + column) + of_query[row];
      simd::store(scores + column,
                  is_member(current, column) ? sum : simd::splat<Vector>(-INFINITY));
    }
  }
}

}  // namespace hopgt::blocks
