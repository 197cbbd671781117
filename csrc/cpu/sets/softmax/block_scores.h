// The scores of a block, which its forward and backward share.
#pragma once

#include "cpu/sets/traversal/blocks.h"
#include "cpu/simd/transpose.h"
#include "random.h"

namespace hopgt::blocks {

// score = Σ (1 - slope) pair_term + slope att · k + row_term. Only the additive one has a slope.
template <class Score>
class Scores {
 public:
  explicit Scores(const SetProblem& problem);

  bool is_finite(const Block& block) const {
    return blocks::is_finite(problem_.inputs.k, block) &&
           blocks::is_finite(problem_.inputs.v, block);
  }

  void select(const Block& block, int64_t head);

  // Fill `score`, with -inf for non-members and padding. The first also fills `lefts`.
  [[gnu::noinline]] void compute(FullRows batch);
  [[gnu::noinline]] void compute(const ThinRows& batch);

  // Score::left of q plus the type embedding.
  template <class C>
  HOPGT_INLINE C load_left(const BlockRow& row, int64_t channel) const {
    C query = C::load(q_[row.row] + channel);
    for (int i = 0; i < C::kWidth / C::kStep; ++i) {
      if (type_emb_) query[i] += C::load(type_emb_[row.type_pair] + channel, i);
      query[i] = Score::left(query[i], C::load(problem_.inputs.att.at<float>(head_) + channel, i));
    }
    return query;
  }

  // A vector whose lanes add up to the row's terms.
  template <class C>
  static HOPGT_INLINE auto row_terms(const C& left, const C& att) {
    auto sum = Score::row_term(left[0], att[0]);
    for (int i = 1; i < C::kWidth / C::kStep; ++i) sum += Score::row_term(left[i], att[i]);
    return sum;
  }

  // What dropout multiplies a row's weights by, from the place `at` of `score` on.
  template <class Batch>
  HOPGT_INLINE Vector dropout_factor(const Batch& batch, int row, int at) {
    using Bits = simd::Vec<uint32_t>;
    const Bits columns = std::is_same_v<Batch, ThinRows>
                             ? simd::load<Bits>(thin_columns_.data() + at)
                             : simd::iota<Bits>() + static_cast<uint32_t>(at - batch.start(row));
    const uint32_t stream = random_stream(seed_, batch.rows[row].row, head_);
    const Bits bits = random_bits(stream, columns + static_cast<uint32_t>(first_column_));
    return bits >= problem_.settings.drop_below ? simd::splat<Vector>(problem_.settings.kept_scale)
                                                : Vector{};
  }

  // The selected head of the block's rows of a [N, H, width] tensor.
  Rows<float> columns(const View& tensor) const {
    return {tensor.at<float>(first_column_, head_), tensor.stride[0]};
  }

  // Writes those as out [width, kColumns], from `first_channel` on.
  void transpose(const View& tensor, Matrix& out, int64_t first_channel = 0) const;

  const float slope;
  Matrix lefts;
  Matrix keys;  // [width, kColumns], if there are full rows
  Buffer<float> score;

 private:
  const SetProblem& problem_;
  const int64_t seed_;
  int64_t first_column_ = 0, head_ = 0;
  Rows<float> q_{nullptr, 0}, type_emb_{nullptr, 0};  // Of the selected head.
  Buffer<uint32_t> thin_columns_;                     // Beside `score`, with dropout.
  alignas(64) float of_key_[kColumns] = {};
  Lookahead ahead_;
};

template <class Score>
Scores<Score>::Scores(const SetProblem& problem)
    : slope(static_cast<float>(problem.settings.negative_slope)),
      lefts(kRows, problem.inputs.k.shape[2]),
      keys(problem.inputs.k.shape[2], kColumns),
      score(kRows * kColumns),
      problem_(problem),
      seed_(problem.labels.seed ? *problem.labels.seed.at<int64_t>() : 0) {}

template <class Score>
void Scores<Score>::select(const Block& block, int64_t head) {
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

template <class Score>
void Scores<Score>::transpose(const View& tensor, Matrix& out, int64_t first_channel) const {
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

template <class Score>
void Scores<Score>::compute(FullRows batch) {
  const float* att = problem_.inputs.att.at<float>(head_);
  const int count = batch.size();
  float of_query[kRows] = {};
  for_each_chunk<float, 4>(problem_.inputs.q.shape[2], [&]<class V, int N>(int64_t channel) {
    using C = Chunk<V, N>;
    const C weights = C::load(att + channel);
    for (int row = 0; row < count; ++row) {
      const C left = load_left<C>(batch.rows[row], channel);
      left.store(lefts[row] + channel);
      of_query[row] += simd::reduce_sum(row_terms(left, weights));
    }
  });
  const auto term = [att](int64_t channel, float left, Vector key) {
    return Score::pair_term(simd::splat<Vector>(left), key, simd::splat<Vector>(att[channel]));
  };
  product_by_column(count, lefts, keys, term, score.data(), ahead_);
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

template <class Score>
void Scores<Score>::compute(const ThinRows& batch) {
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
      const C left = load_left<C>(batch.rows[row], channel);
      const auto term = [&](V& sum, int i, V key) {
        sum += Score::pair_term(left[i], key, gated[i]);
      };
      batch.add_dots<C>(row, k, row_terms(left, C::load(att)), term, scores);
      ahead_.fetch_row();
    }
  };
  for_each_chunk<float, ThinRows::kVectors>(problem_.inputs.k.shape[2], add);
}

}  // namespace hopgt::blocks
