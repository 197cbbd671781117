#pragma once

#include "cpu/attention/blocks.h"
#include "cpu/attention/gradients.h"

namespace hopgt::blocks {

class Backward {
 public:
  Backward(const Attention& problem, PartGradients<float>& part)
      : problem_(problem),
        part_(part),
        width_(problem.inputs.k.shape[2]),
        value_width_(problem.inputs.v.shape[2]),
        scores_(problem),
        values_(value_width_, kColumns),
        dz_(kRows, value_width_),
        dscore_(kRows, kColumns),
        gated_(kColumns, width_),
        last_dv_(value_width_, kColumns),
        last_gated_(width_, kColumns) {}

  bool add(const Block& block) {
    if (!scores_.is_finite(block)) return false;
    for (int64_t head = 0; head < problem_.inputs.v.shape[1]; ++head) {
      scores_.select(block, head);
      ahead_.start(block, head, part_.all.k, part_.all.v);
      scores_.transpose(problem_.inputs.v, values_);
      for_each_batch(block, [&](std::span<const BlockRow> rows) {
        scores_.compute(rows);
        through_values(rows, head);
        for_each_whole_chunk<float, kVectors / 2>(width_, [&]<class V, int N>(int64_t channel) {
          through_scores<V, N>(rows, head, channel);
        });
        through_last_scores(rows, head);
      });
      hand_over(last_dv_, value_width_, scores_.columns(part_.all.v));
      hand_over(last_gated_, width_, gated_);
      finish_keys(head);
    }
    part_.count_pairs(kColumns * std::ssize(block.rows));
    return true;
  }

 private:
  // Adds to dv, and leaves dscore_.
  void through_values(std::span<const BlockRow> rows, int64_t head) {
    const int count = static_cast<int>(rows.size());
    float mean[kRows] = {};  // dz · z
    for_each_chunk<float, 4>(value_width_, [&]<class V, int N>(int64_t channel) {
      using C = Chunk<V, N>;
      const Rows<float> z(part_.saved.z, head, channel), dz(part_.saved.dz, head, channel);
      for (int row = 0; row < count; ++row) {
        const C dout = C::load(dz[rows[row].set]);
        V sum{};
        for (int i = 0; i < N; ++i) sum += dout[i] * C::load(z[rows[row].set], i);
        dout.store(dz_[row] + channel);
        mean[row] += simd::reduce_sum(sum);
      }
    });
    product_by_column(
        count, dz_, values_, [](int64_t, float a, Vector b) { return a * b; }, dscore_, ahead_);

    const Rows<float> softmax(part_.saved.softmax, head, 0), weights(scores_.score.first, kColumns),
        dscore(dscore_.first, kColumns);
    for (int row = 0; row < count; ++row) {
      const float highest = softmax[rows[row].set][0], scale = 1 / softmax[rows[row].set][1];
      Vector total = {};
      for (int column = 0; column < kColumns; column += kLanes) {
        const Vector weight =
            simd::exp(simd::load<Vector>(weights[row] + column) - highest) * scale;
        const Vector factor = problem_.labels.seed ? scores_.dropout_factor(rows[row], column)
                                                   : simd::splat<Vector>(1);
        simd::store(weights[row] + column, weight * factor);
        const Vector gradient =
            weight * (factor * simd::load<Vector>(dscore[row] + column) - mean[row]);
        simd::store(dscore[row] + column, gradient);
        simd::add_to(column_total_ + column, gradient);
        total += gradient;
      }
      row_total_[row] = simd::reduce_sum(total);
    }
    dscore_.clear(count, ceil_div(count, 4) * 4);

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

  // Sums dscore where q + k > 0, by row and by column. With G = (1 - slope) times those sums, plus
  // slope times the totals: dq = att G_row, dk = att G_column, and datt = Σ q G_row + Σ k G_column.
  template <class V, int N>
  void through_scores(std::span<const BlockRow> rows, int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    constexpr int R = 4;
    const Rows<float> k = scores_.columns(problem_.inputs.k), gated = gated_;
    C datt = {};
    for (size_t first = 0; first < rows.size(); first += R) {
      C negated[R], by_row[R] = {};
      for (int r = 0; r < R; ++r) negated[r] = C::load(scores_.negated_query[first + r] + channel);
      const float* dscore = dscore_[first];
      for (int column = 0; column < kColumns; ++column) {
        const C key = C::load(k[column] + channel);
        C by_column = C::load(gated[column] + channel);
        HOPGT_UNROLL
        for (int r = 0; r < R; ++r) {
          const V value = simd::splat<V>(dscore[r * kColumns + column]);
          for (int i = 0; i < N; ++i)
            add_where_greater(key[i], negated[r][i], value, by_row[r][i], by_column[i]);
        }
        by_column.store(gated[column] + channel);
      }
      HOPGT_UNROLL
      for (int r = 0; r < R; ++r) {
        if (first + r >= rows.size()) continue;
        finish_query(rows[first + r], first + r, head, channel, by_row[r], datt);
      }
    }
    datt.add_to(part_.att.rows(head, channel)[0]);
  }

  // The same for the channels past `whole_vectors`.
  void through_last_scores(std::span<const BlockRow> rows, int64_t head) {
    const Rows<float> negated = scores_.negated_query;
    const float *keys = scores_.keys.first, *dscore = dscore_.first;
    float *by_column = last_gated_.first, *datt = part_.att.rows(head)[0];
    const auto gate = [=](int row, int64_t channel, int column) HOPGT_INLINED {
      const int64_t at = channel * kColumns + column;
      const Vector value = simd::load<Vector>(dscore + row * kColumns + column);
      const Vector gated = simd::load<Vector>(keys + at) > negated[row][channel] ? value : Vector{};
      simd::add_to(by_column + at, gated);
      return gated;
    };
    const auto finish = [&]<class V>(int row, int64_t channel, V by_row) HOPGT_INLINED {
      auto sum = Chunk<V, 1>::load(datt + channel);
      finish_query(rows[row], row, head, channel, Chunk<V, 1>{by_row}, sum);
      sum.store(datt + channel);
    };
    sum_over_columns(static_cast<int>(rows.size()), width_, gate, finish);
  }

  template <class V, int N, class C = Chunk<V, N>>
  HOPGT_INLINE void finish_query(const BlockRow& row, int64_t index, int64_t head, int64_t channel,
                                 Chunk<V, N> gated, Chunk<V, N>& datt) {
    const float *att = problem_.inputs.att.at<float>(head) + channel, slope = scores_.slope;
    for (int i = 0; i < N; ++i) {
      gated[i] = (1 - slope) * gated[i] + slope * row_total_[index];
      datt[i] -= gated[i] * C::load(scores_.negated_query[index] + channel, i);
      gated[i] *= C::load(att, i);
    }
    gated.add_to(part_.q(row.row, head) + channel);
    if (part_.all.type_emb) gated.add_to(part_.type_emb.rows(head, channel)[row.type_pair]);
  }

  template <class V>
  static HOPGT_INLINE void add_where_greater(V a, V b, V value, V& first, V& second) {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == 64) {  // Masked, and one each on the add and the FMA units.
      const __mmask16 where = _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
      first = _mm512_mask3_fmadd_ps(value, simd::splat<V>(1), first, where);
      second = _mm512_mask_add_ps(second, where, second, value);
      return;
    }
#endif
    const V gated = a > b ? value : V{};
    first += gated;
    second += gated;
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
          datt[i] += gated[i] * C::load(k[column] + channel, i);
          C::add(dk[column] + channel, i, gated[i] * att[i]);
        }
      }
      datt.add_to(part_.att.rows(head, channel)[0]);
    });
    gated_.clear(0, kColumns);
    std::ranges::fill(column_total_, 0.0f);
  }

  const Attention& problem_;
  PartGradients<float>& part_;
  const int64_t width_, value_width_;
  Scores scores_;
  Lookahead ahead_;
  Matrix values_, dz_, dscore_, gated_;
  Matrix last_dv_, last_gated_;  // Transposed, for the channels past `whole_vectors`.
  alignas(64) float column_total_[kColumns] = {}, row_total_[kRows];  // Of dscore.
};

}  // namespace hopgt::blocks
