// Attention's backward pass over a block: 64 consecutive nodes and the sets that contain them.
#pragma once

#include "cpu/sets/softmax/block_scores.h"
#include "cpu/sets/traversal/gradients.h"

namespace hopgt::blocks {

template <class Score>
class Backward {
 public:
  Backward(const SetProblem& problem, PartGradients<float>& part)
      : problem_(problem),
        part_(part),
        width_(problem.inputs.k.shape[2]),
        value_width_(problem.inputs.v.shape[2]),
        scores_(problem),
        values_(value_width_, kColumns),
        dz_(kRows, value_width_),
        dscore_(kRows * kColumns),
        gated_(kColumns, width_),
        last_dv_(value_width_, kColumns),
        last_gated_(width_, kColumns) {}

  bool add(const Block& block) {
    if (!scores_.is_finite(block)) return false;
    thin_.assign(block.thin);
    dscore_.grow(thin_.start(thin_.size()));
    for (int64_t head = 0; head < problem_.inputs.v.shape[1]; ++head) {
      scores_.select(block, head);
      ahead_.start(block, head, part_.all.k, part_.all.v);
      if (!block.full.empty()) add_full_rows(block, head);
      scores_.compute(thin_);
      through_thin_values(head);
      for_each_chunk<float, ThinRows::kVectors>(width_, [&]<class V, int N>(int64_t channel) {
        through_thin_scores<V, N>(head, channel);
      });
      finish_keys(head);
    }
    part_.count_pairs(kColumns * std::ssize(block.full) + thin_.start(thin_.size()));
    return true;
  }

 private:
  void add_full_rows(const Block& block, int64_t head) {
    scores_.transpose(problem_.inputs.v, values_);
    for_each_batch(block, [&](FullRows batch) {
      scores_.compute(batch);
      through_values(batch, head);
      for_each_whole_chunk<float, kVectors / 2>(width_, [&]<class V, int N>(int64_t channel) {
        through_scores<V, N>(batch.rows, head, channel);
      });
      through_last_scores(batch.rows, head);
    });
    hand_over(last_dv_, value_width_, scores_.columns(part_.all.v));
    hand_over(last_gated_, width_, gated_);
  }

  // From dz · v in dscore_, leaves the scores' gradients there, and the weights in their place.
  void through_softmax(const auto& batch, int64_t head) {
    const Rows<float> softmax(part_.saved.statistics, head, 0);
    const float* means = part_.saved.means.data() + head;
    const int64_t heads = problem_.inputs.v.shape[1];
    const bool dropout = static_cast<bool>(problem_.labels.seed);
    float *const weights = scores_.score.data(), *const dscore = dscore_.data();
    for (int row = 0; row < batch.size(); ++row) {
      const int64_t set = batch.rows[row].set;
      const float highest = softmax[set][0], scale = 1 / softmax[set][1], mean = means[set * heads];
      for (int at = batch.start(row), end = batch.start(row + 1); at < end; at += kLanes) {
        const Vector weight = simd::exp(simd::load<Vector>(weights + at) - highest) * scale;
        const Vector factor =
            dropout ? scores_.dropout_factor(batch, row, at) : simd::splat<Vector>(1);
        simd::store(weights + at, weight * factor);
        simd::store(dscore + at, weight * (factor * simd::load<Vector>(dscore + at) - mean));
      }
    }
    for (int row = 0; scores_.slope != 0 && row < batch.size(); ++row) add_totals(batch, row);
  }

  void add_totals(FullRows batch, int row) {
    using C = Chunk<Vector, kColumns / kLanes>;
    const C gradient = C::load(dscore_.data() + batch.start(row));
    gradient.add_to(column_total_);
    Vector total = {};
    for (const Vector part : gradient.vectors) total += part;
    row_total_[row] = simd::reduce_sum(total);
  }

  void add_totals(const ThinRows& batch, int row) {
    float total = 0;
    batch.for_each_member(row, [&, dscore = dscore_.data()](int64_t at, int64_t column) {
      total += dscore[at];
      column_total_[column] += dscore[at];
    });
    row_total_[row] = total;
  }

  // These two add to dv, and leave dscore_.
  void through_thin_values(int64_t head) {
    const Rows<float> dz(part_.saved.dz, head);
    std::fill_n(dscore_.data(), thin_.start(thin_.size()), 0.0f);
    const auto add = [&]<class V, int N>(int64_t channel) HOPGT_APART {
      using C = Chunk<V, N>;
      const Rows<float> v = scores_.columns(problem_.inputs.v).from(channel);
      for (int row = 0; row < thin_.size(); ++row) {
        const C dout = C::load(dz[thin_.rows[row].set] + channel);
        const auto term = [&](V& sum, int i, V value) { sum += dout[i] * value; };
        thin_.add_dots<C>(row, v, -V{}, term, dscore_.data());
        ahead_.fetch_row();
      }
    };
    for_each_chunk<float, ThinRows::kVectors>(value_width_, add);
    through_softmax(thin_, head);
    thin_.scatter(scores_.score.data(), dz, value_width_, scores_.columns(part_.all.v));
  }

  void through_values(FullRows batch, int64_t head) {
    const int count = batch.size();
    for_each_chunk<float, 4>(value_width_, [&]<class V, int N>(int64_t channel) {
      const Rows<float> dz(part_.saved.dz, head, channel);
      for (int row = 0; row < count; ++row)
        Chunk<V, N>::load(dz[batch.rows[row].set]).store(dz_[row] + channel);
    });
    product_by_column(
        count, dz_, values_, [](int64_t, float a, Vector b) { return a * b; }, dscore_.data(),
        ahead_);
    through_softmax(batch, head);

    const Rows<float> weights(scores_.score.data(), kColumns);
    const Rows<float> dv = scores_.columns(part_.all.v);
    add_product(
        kColumns, count,
        [weights](int column, int64_t row) { return weights.first[row * kColumns + column]; }, dz_,
        value_width_, [dv](int column) { return dv[column]; });

    using C = Chunk<Vector, kVectors>;
    const int64_t whole = whole_vectors(value_width_);
    const Rows<float> dz(dz_.first + whole, value_width_), last_dv(last_dv_[whole], kColumns);
    for (int column = 0; column < kColumns; column += C::kWidth) {
      product(
          static_cast<int>(value_width_ - whole), count,
          [dz](int channel, int64_t row) { return dz[row][channel]; }, weights, column, C{},
          [](int64_t, float a, Vector b) { return a * b; },
          [=](int channel, int64_t column, const C& sum) {
            sum.add_to(last_dv[channel] + column);
          });
    }
  }

  // Adds the channels past `whole_vectors` of a [width, kColumns] to a [kColumns, width].
  static void hand_over(Matrix& from, int64_t width, Rows<float> to) {
    for (int64_t channel = whole_vectors(width); channel < width; ++channel) {
      for (int column = 0; column < kColumns; ++column)
        to[column][channel] += from[channel][column];
    }
    from.clear(whole_vectors(width), width);
  }

  // Sums Score::add_pair by row and by column. For the additive score, with G = (1 - slope) times
  // those sums, plus slope times the totals: dq = att G_row, dk = att G_column, and datt = Σ q
  // G_row + Σ k G_column.
  template <class V, int N>
  void through_scores(std::span<const BlockRow> rows, int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    constexpr int R = Block::kFullStep;
    const Rows<float> k = scores_.columns(problem_.inputs.k), gated = gated_;
    C datt = {};
    for (size_t first = 0; first < rows.size(); first += R) {
      C left[R], by_row[R] = {};
      for (int r = 0; r < R; ++r) left[r] = C::load(scores_.lefts[first + r] + channel);
      const float* dscore = dscore_.data() + first * kColumns;
      for (int column = 0; column < kColumns; ++column) {
        const C key = C::load(k[column] + channel);
        C by_column = C::load(gated[column] + channel);
        HOPGT_UNROLL
        for (int r = 0; r < R; ++r) {
          const V value = simd::splat<V>(dscore[r * kColumns + column]);
          for (int i = 0; i < N; ++i)
            Score::add_pair(left[r][i], key[i], value, by_row[r][i], by_column[i]);
        }
        by_column.store(gated[column] + channel);
      }
      HOPGT_UNROLL
      for (int r = 0; r < R; ++r) {
        finish_query(rows[first + r], first + r, head, channel, left[r], by_row[r], datt);
      }
    }
    datt.add_to(part_.att.rows(head, channel)[0]);
  }

  // The same for the channels past `whole_vectors`.
  void through_last_scores(std::span<const BlockRow> rows, int64_t head) {
    const Rows<float> left = scores_.lefts;
    const float *keys = scores_.keys.first, *dscore = dscore_.data();
    float *by_column = last_gated_.first, *datt = part_.att.rows(head)[0];
    const auto gate = [=](int row, int64_t channel, int column) HOPGT_INLINED {
      const int64_t at = channel * kColumns + column;
      const Vector value = simd::load<Vector>(dscore + row * kColumns + column);
      Vector of_row = {}, of_column = simd::load<Vector>(by_column + at);
      Score::add_pair(simd::splat<Vector>(left[row][channel]), simd::load<Vector>(keys + at), value,
                      of_row, of_column);
      simd::store(by_column + at, of_column);
      return of_row;
    };
    const auto finish = [&]<class V>(int row, int64_t channel, V by_row) HOPGT_INLINED {
      auto sum = Chunk<V, 1>::load(datt + channel);
      finish_query(rows[row], row, head, channel, sum.load(left[row] + channel),
                   Chunk<V, 1>{by_row}, sum);
      sum.store(datt + channel);
    };
    sum_over_columns(static_cast<int>(rows.size()), width_, gate, finish);
  }

  // And for thin rows.
  template <class V, int N>
  [[gnu::noinline]] void through_thin_scores(int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    const Rows<float> k = scores_.columns(problem_.inputs.k).from(channel);
    const Rows<float> gated = gated_.from(channel);
    const float* dscore = dscore_.data();
    C datt = {};
    for (int row = 0; row < thin_.size(); ++row) {
      const C left = scores_.template load_left<C>(thin_.rows[row], channel);
      C by_row = {};
      thin_.for_each_member(row, [&](int64_t at, int64_t column) HOPGT_INLINED {
        const V value = simd::splat<V>(dscore[at]);
        C by_column = C::load(gated[column]);
        for (int i = 0; i < N; ++i)
          Score::add_pair(left[i], C::load(k[column], i), value, by_row[i], by_column[i]);
        by_column.store(gated[column]);
      });
      finish_query(thin_.rows[row], row, head, channel, left, by_row, datt);
    }
    datt.add_to(part_.att.rows(head, channel)[0]);
  }

  template <class V, int N, class C = Chunk<V, N>>
  HOPGT_INLINE void finish_query(const BlockRow& row, int64_t index, int64_t head, int64_t channel,
                                 Chunk<V, N> left, Chunk<V, N> gated, Chunk<V, N>& datt) {
    const float *att = problem_.inputs.att.at<float>(head) + channel, slope = scores_.slope;
    for (int i = 0; i < N; ++i) {
      gated[i] = (1 - slope) * gated[i] + slope * row_total_[index];
      if (Score::kLearnsAtt) datt[i] -= gated[i] * left[i];
      gated[i] *= C::load(att, i);
    }
    gated.add_to(part_.q(row.row, head) + channel);
    if (part_.all.type_emb) gated.add_to(part_.type_emb.rows(head, channel)[row.type_pair]);
  }

  void finish_keys(int64_t head) {
    const float slope = scores_.slope;
    const Rows<float> k = scores_.columns(problem_.inputs.k), dk = scores_.columns(part_.all.k);
    for_each_chunk<float, kVectors>(width_, [&]<class V, int N>(int64_t channel) {
      using C = Chunk<V, N>;
      const C att = C::load(problem_.inputs.att.at<float>(head) + channel);
      C datt = {};
      for (int column = 0; column < kColumns; ++column) {
        C gated = C::load(gated_[column] + channel);
        for (int i = 0; i < N; ++i) {
          gated[i] = (1 - slope) * gated[i] + slope * column_total_[column];
          if (Score::kLearnsAtt) datt[i] += gated[i] * C::load(k[column] + channel, i);
          C::add(dk[column] + channel, i, Score::key_gradient(gated[i], att[i]));
        }
      }
      datt.add_to(part_.att.rows(head, channel)[0]);
    });
    gated_.clear(0, kColumns);
    std::ranges::fill(column_total_, 0.0f);
  }

  const SetProblem& problem_;
  PartGradients<float>& part_;
  const int64_t width_, value_width_;
  Scores<Score> scores_;
  Lookahead ahead_;
  ThinRows thin_;
  Matrix values_, dz_;
  Buffer<float> dscore_;
  Matrix gated_;
  Matrix last_dv_, last_gated_;  // Transposed, for the channels past `whole_vectors`.
  alignas(64) float column_total_[kColumns] = {}, row_total_[Block::kMostRows] = {};  // Of dscore.
};

}  // namespace hopgt::blocks
