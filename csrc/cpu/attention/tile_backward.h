#pragma once

#include "cpu/attention/gradients.h"
#include "cpu/attention/scores.h"

namespace hopgt {

template <class T>
class TileBackward {
  using Vector = simd::Vec<T>;

 public:
  TileBackward(const Attention& problem, PartGradients<T>& part)
      : problem_(problem), part_(part), grads_(part.all) {}

  void add(const Tile& tile) {
    for (const View* rows : {&problem_.inputs.k, &problem_.inputs.v, &grads_.v, &grads_.k})
      prefetch_rows<T>(tile, *rows);
    const bool edges = tile.has_edges && grads_.edge_emb;
    for (int64_t head = 0; head < grads_.q.shape[1]; ++head) {
      compute_scores(problem_, tile, head, dscore_);
      compute_weights(tile, head);
      if (problem_.labels.seed) draw_dropout(problem_, tile, head, factor_);
      std::fill_n(dscore_, tile.size, T{0});
      for_each_chunk<T, 4>(grads_.v.shape[2], [&]<class V, int N>(int64_t channel) {
        problem_.labels.seed ? through_values<V, N, true>(tile, head, channel)
                             : through_values<V, N, false>(tile, head, channel);
      });
      // A member with all the weight has no gradient; what dropout leaves there is rounding.
      for (int i = 0; i < tile.size; ++i) dscore_[i] *= weight_[i] == 1 ? 0 : weight_[i];
      for_each_chunk<T, simd::kRegisters / 8>(
          grads_.q.shape[2], [&]<class V, int N>(int64_t channel) {
            edges ? through_scores<V, N, true>(tile, head, channel)
                  : through_scores<V, N, false>(tile, head, channel);
          });
    }
    part_.count_pairs(tile.size);
  }

 private:
  void compute_weights(const Tile& tile, int64_t head) {
    const Rows<T> softmax(part_.saved.softmax, head, 0);
    for (const Segment segment : tile.segments()) {
      const T highest = softmax[segment.set][0], scale = 1 / softmax[segment.set][1];
      for (int i = segment.begin; i < segment.padded_end(); i += simd::kLanes<T>) {
        const Vector weight = simd::exp(simd::load<Vector>(dscore_ + i) - highest) * scale;
        simd::store(weight_ + i, in_segment<Vector>(segment, i) ? weight : Vector{});
      }
    }
  }

  // Subtracting z before the product keeps dscore exact where one member has all the weight.
  template <class V, int N, bool Dropout>
  void through_values(const Tile& tile, int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    const Rows<T> v(problem_.inputs.v, head, channel), dv(grads_.v, head, channel);
    const Rows<T> z(part_.saved.z, head, channel), dz(part_.saved.dz, head, channel);
    for (const Segment segment : tile.segments()) {
      const C out = C::load(z[segment.set]), dout = C::load(dz[segment.set]);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        V sums[kGroup];
        HOPGT_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const int64_t member = tile.member[first + j];
          const T factor = Dropout ? factor_[first + j] : 1, weight = weight_[first + j] * factor;
          for (int i = 0; i < N; ++i) {
            const V gap = C::load(v[member], i) * factor - out[i];
            sums[j] = i ? sums[j] + dout[i] * gap : dout[i] * gap;
          }
          for (int i = 0; i < N; ++i) C::add(dv[member], i, weight * dout[i]);
        }
        simd::add_to(dscore_ + first, sum_each(sums));
      }
    }
  }

  template <class V, int N, bool Edges>
  void through_scores(const Tile& tile, int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    const AttentionInputs& in = problem_.inputs;
    const Rows<T> q(in.q, head, channel);
    const Rows<T> k(in.k, head, channel), dk(grads_.k, head, channel);
    const Rows<T> type_emb(in.type_emb, head, channel),
        dtype_emb = part_.type_emb.rows(head, channel);
    const Rows<T> edge_emb(in.edge_emb, head, channel);
    const Rows<T> dedge_emb = problem_.labels.edge_type ? part_.edge_table.rows(head, channel)
                                                        : Rows<T>(grads_.edge_emb, head, channel);
    const C att = C::load(in.att.at<T>(head) + channel);
    const T slope = static_cast<T>(problem_.settings.negative_slope);
    C datt = {};
    for (const Segment segment : tile.segments()) {
      const C query = load_query<C>(q, type_emb, segment);
      C dquery = {};
      for (int j = segment.begin; j < segment.end(); ++j) {
        const int64_t member = tile.member[j], edge = Edges ? tile.edge_row[j] : 0;
        const V above = simd::splat<V>(dscore_[j]), below = above * slope;
        V gated[N];
        for (int i = 0; i < N; ++i) {
          V x = query[i] + C::load(k[member], i);
          if constexpr (Edges) x += C::load(edge_emb[edge], i);
          gated[i] = x > 0 ? above : below;
          datt[i] += gated[i] * x;
          dquery[i] += gated[i];
        }
        for (int i = 0; i < N; ++i) C::add(dk[member], i, gated[i] * att[i]);
        if constexpr (Edges) {
          for (int i = 0; i < N; ++i) C::add(dedge_emb[edge], i, gated[i] * att[i]);
        }
      }
      for (int i = 0; i < N; ++i) dquery[i] *= att[i];
      dquery.add_to(part_.q(segment.row, head) + channel);
      if (dtype_emb) dquery.add_to(dtype_emb[segment.type_pair]);
    }
    datt.add_to(part_.att.rows(head, channel)[0]);
  }

  const Attention& problem_;
  PartGradients<T>& part_;
  const AttentionInputs& grads_;
  alignas(64) T dscore_[Tile::kCapacity] = {};
  alignas(64) T weight_[Tile::kCapacity];
  alignas(64) T factor_[Tile::kCapacity];
};

}  // namespace hopgt
