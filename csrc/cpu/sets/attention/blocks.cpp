#include "cpu/sets/attention/blocks.h"

namespace hopgt::blocks {

Scores::Scores(const Attention& problem)
    : slope(static_cast<float>(problem.settings.negative_slope)),
      negated_query(kRows, problem.inputs.k.shape[2]),
      keys(problem.inputs.k.shape[2], kColumns),
      score(kRows * kColumns),
      problem_(problem),
      seed_(problem.labels.seed ? *problem.labels.seed.at<int64_t>() : 0) {}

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
  q_ = Rows<float>(problem_.inputs.q, head);
  type_emb_ = Rows<float>(problem_.inputs.type_emb, head);
  if (!block.full.empty() || slope != 0) transpose(problem_.inputs.k, keys);
  if (slope == 0) return;
  const float* att = problem_.inputs.att.at<float>(head);
  Chunk<Vector, kColumns / kLanes> sums = {};
  for (int64_t channel = 0; channel < problem_.inputs.k.shape[2]; ++channel) {
    for (int i = 0; i < kColumns / kLanes; ++i)
      sums[i] += slope * att[channel] * sums.load(keys[channel], i);
  }
  sums.store(of_key_);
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

void Scores::compute(FullRows batch) {
  const float* att = problem_.inputs.att.at<float>(head_);
  const int count = batch.size();
  float of_query[kRows] = {};
  for_each_chunk<float, 4>(problem_.inputs.q.shape[2], [&]<class V, int N>(int64_t channel) {
    using C = Chunk<V, N>;
    const C weights = C::load(att + channel);
    for (int row = 0; row < count; ++row) {
      const C negated = load_negated_query<C>(batch.rows[row], channel);
      negated.store(negated_query[row] + channel);
      of_query[row] -= simd::reduce_sum(weights.dot(negated));
    }
  });
  const auto term = [att](int64_t channel, float negated, Vector key) {
    return att[channel] * simd::max(simd::splat<Vector>(negated), key);
  };
  product_by_column(count, negated_query, keys, term, score.data(), ahead_);
  const float gated = 1 - slope;
  for (int row = 0; row < count; ++row) {
    float* scores = score.data() + batch.start(row);
    const BlockRow current = batch.rows[row];
    for (int column = 0; column < kColumns; column += kLanes) {
      const Vector sum = gated * simd::load<Vector>(scores + column) +
                         simd::load<Vector>(of_key_ + column) + of_query[row];
      simd::store(scores + column,
                  is_member(current, column) ? sum : simd::splat<Vector>(-INFINITY));
    }
  }
}

void Scores::compute(const ThinRows& batch) {
  const int count = batch.size(), size = batch.start(count);
  score.grow(size);
  float* scores = score.data();
  std::fill_n(scores, size, 0.0f);
  for (int row = 0; row < count; ++row) {
    const int last = (std::popcount(batch.rows[row].members) - 1) % kLanes;
    simd::store(scores + batch.start(row + 1) - kLanes,
                simd::iota<simd::Vec<int32_t>>() > last ? Vector{} - INFINITY : Vector{});
  }
  for (int row = 0; slope != 0 && row < count; ++row)
    batch.for_each_member(row, [&](int64_t at, int64_t column) { scores[at] = of_key_[column]; });
  if (problem_.labels.seed) {
    thin_columns_.grow(size);
    for (int row = 0; row < count; ++row) {
      batch.for_each_member(row, [out = thin_columns_.data()](int64_t at, int64_t column) {
        out[at] = static_cast<uint32_t>(column);
      });
    }
  }
  const auto add = [&]<class V, int N>(int64_t channel) HOPGT_APART {
    using C = Chunk<V, N>;
    const float* att = problem_.inputs.att.at<float>(head_) + channel;
    const Rows<float> k = columns(problem_.inputs.k).from(channel);
    C gated = C::load(att);
    for (int i = 0; i < N; ++i) gated[i] *= 1 - slope;
    for (int row = 0; row < count; ++row) {
      const C negated = load_negated_query<C>(batch.rows[row], channel);
      const auto term = [&](V& sum, int i, V key) { sum += gated[i] * simd::max(negated[i], key); };
      batch.add_dots<C>(row, k, -C::load(att).dot(negated), term, scores);
      ahead_.fetch_row();
    }
  };
  for_each_chunk<float, ThinRows::kVectors>(problem_.inputs.k.shape[2], add);
}

}  // namespace hopgt::blocks
