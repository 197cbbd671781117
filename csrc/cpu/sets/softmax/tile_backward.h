// Attention's backward pass over a tile, which is a list of pairs.
#pragma once

#include "cpu/sets/softmax/tile_scores.h"
#include "cpu/sets/traversal/gradients.h"

namespace hopgt {

template <class T, class Score>
class TileBackward {
 public:
  TileBackward(const SetProblem& problem, PartGradients<T>& part)
      : problem_(problem),
        part_(part),
        grads_(part.all),
        scores_(problem),
        gated_(grads_.att.numel()),
        discarded_(widest_row(grads_)) {}

  void add(const Tile& tile) {
    scores_.compute(tile);
    scores_.exponentiate(
        tile, [softmax = Rows<T>(part_.saved.statistics)](int64_t set) { return softmax[set]; });
    with_width<T>(grads_.v.shape[2], [&](auto width) {
      scores_.with_edge_values(tile, [&](auto edges) {
        problem_.labels.seed ? through_values<true, edges>(tile, width)
                             : through_values<false, edges>(tile, width);
      });
    });
    with_width<T>(grads_.k.shape[2], [&](auto width) {
      const bool edges = tile.has_edges && grads_.edge_emb;
      edges ? through_scores<true>(tile, width) : through_scores<false>(tile, width);
    });
    part_.count_pairs(tile.size);
  }

 private:
  // Adds to dv, and replaces the scores with their gradients. Where edges add to the values, it
  // leaves the weights after dropout in place of the factors.
  template <bool Dropout, bool Edges>
  [[gnu::noinline]] void through_values(const Tile& tile, auto width) {
    using simd::load;
    dmembers_.find(grads_.v, tile, tile.member, discarded_.data());
    const auto v = scores_.values(), dv = dmembers_.read(), rows = scores_.template edges<Edges>();
    const Rows<T> z(part_.saved.z), dz(part_.saved.dz), softmax(part_.saved.statistics);
    const int64_t heads = grads_.v.shape[1];
    for (const Segment& current : tile.segments()) {
      const Segment segment = current;
      prefetch_row(z[tile.ahead(current).set], heads * width);
      prefetch_row(dz[tile.ahead(current).set], heads * width);
      const T *out = z[segment.set], *dout = dz[segment.set], *state = softmax[segment.set];
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        const GroupRows<T> value = v(first), dvalue = dv(first);
        const GroupRows<T> edge = Edges ? scores_.embeddings(rows(first)) : GroupRows<T>{};
        const auto padding = is_padding<T>(tile, first);
        T* score = scores_.score(first);
        T* const factors = scores_.factor(first);
        for (int64_t head = 0; head < heads; ++head) {
          const PerPair<T> weight = load<PerPair<T>>(score + kGroup * head) / state[2 * head + 1];
          const PerPair<T> factor =
              Dropout ? load<PerPair<T>>(factors + kGroup * head) : simd::splat<PerPair<T>>(1);
          const PerPair<T> kept = weight * factor;
          if (Edges) simd::store(factors + kGroup * head, padding ? PerPair<T>{} : kept);
          // Subtracting z before the product keeps dscore exact where one member has all the
          // weight.
          const auto add = [&]<class V>(int64_t at, V* sums) HOPGT_INLINED {
            const V mean = load<V>(out + at), upstream = load<V>(dout + at);
            for (int j = 0; j < kGroup; ++j) {
              V sent = load<V>(value[j] + at);
              if constexpr (Edges) sent += load<V>(edge[j] + at);
              sums[j] += upstream * (sent * factor[j] - mean);
            }
            for (int j = 0; j < kGroup; ++j) simd::add_to(dvalue[j] + at, kept[j] * upstream);
          };
          // Such a member has no gradient; what dropout leaves there is rounding.
          const PerPair<T> dscore =
              sum_over<T>(head, width, add) * (weight == 1 ? PerPair<T>{} : weight);
          simd::store(score + kGroup * head, padding ? PerPair<T>{} : dscore);
        }
      }
    }
  }

  template <bool Edges>
  [[gnu::noinline]] void through_scores(const Tile& tile, auto width) {
    using simd::load;
    const SetInputs& in = problem_.inputs;
    if (grads_.k.pointer != grads_.v.pointer)
      dmembers_.find(grads_.k, tile, tile.member, discarded_.data());
    const auto k = scores_.keys(), dk = dmembers_.read(), rows = scores_.template edges<Edges>();
    const View& of_edges = problem_.labels.edge_type ? part_.edge_table.view()
                           : in.edge_attr            ? grads_.edge_attr
                                                     : grads_.edge_emb;
    if (Edges) dedges_.find(of_edges, tile, tile.edge_row, discarded_.data());
    const auto drows = Edges ? dedges_.read() : typename RowTable<T>::Reader{};
    const Rows<T> dtype_emb = part_.type_emb.rows();
    EdgeFeatures<T>* features = Edges && in.edge_attr ? &scores_.features : nullptr;
    const T* att = in.att.at<T>();
    T *datt = part_.att.rows()[0], *by_row = gated_.data();
    const T slope = static_cast<T>(problem_.settings.negative_slope);
    const int64_t heads = in.k.shape[1];
    for (const Segment segment : tile.segments()) {
      const T* q = scores_.query(segment);
      const T* dout = Rows<T>(part_.saved.dz)[segment.set];
      prefetch_row(part_.q(segment.row), heads * width);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        GroupRows<T> key = k(first), dkey = dk(first), edge = {}, dedge = {};
        if (Edges) {
          edge = scores_.embeddings(rows(first));
          dedge = features ? features->gradient() : drows(first);
        }
        const T *dscores = scores_.score(first), *kept = scores_.factor(first);
        // spread(values, j) gives pair j's number from an [H, kGroup], in the lanes of a vector.
        const auto add = [&]<class V>(int64_t at, V, auto spread) HOPGT_INLINED {
          const V query = load<V>(q + at), weights = load<V>(att + at);
          TermGradients<V> of[kGroup];
          for (int j = 0; j < kGroup; ++j) {
            V of_member = load<V>(key[j] + at);
            if constexpr (Edges) of_member += load<V>(edge[j] + at);
            of[j] = Score::gradients(query, of_member, weights, slope, spread(dscores, j));
          }
          if (Score::kLearnsAtt)
            simd::add_to(datt + at, of[0].att + of[1].att + of[2].att + of[3].att);
          simd::add_to(by_row + at, (of[0].q + of[1].q) + (of[2].q + of[3].q));
          for (int j = 0; j < kGroup; ++j) simd::add_to(dkey[j] + at, of[j].key);
          for (int j = 0; Edges && j < kGroup; ++j) {
            if (Score::kEdgeInValues) of[j].key += spread(kept, j) * load<V>(dout + at);
            simd::add_to(dedge[j] + at, of[j].key);
          }
        };
        int64_t head = 0;
        for (; kLanesAreHeads<decltype(width)> && head + kGroup <= heads; head += kGroup) {
          add(head, PerPair<T>{}, [head](const T* values, int j) HOPGT_INLINED {
            const T* const of_pair = values + kGroup * head + j;
            return PerPair<T>{of_pair[0], of_pair[kGroup], of_pair[2 * kGroup],
                              of_pair[3 * kGroup]};
          });
        }
        for (; head < heads; ++head) {
          for_each_vector<T>(head, width, [&]<class V>(int64_t at) HOPGT_INLINED {
            add(at, V{}, [head](const T* values, int j) HOPGT_INLINED {
              return simd::splat<V>(values[kGroup * head + j]);
            });
          });
        }
        if (features && grads_.edge_attr) features->differentiate_attr(drows(first));
        if (features) features->differentiate_basis(rows(first), part_.edge_table.rows());
      }
      T *dq = part_.q(segment.row), *dtype = dtype_emb ? dtype_emb[segment.type_pair] : nullptr;
      for_each_vector<T>(0, heads * width, [&]<class V>(int64_t at) HOPGT_INLINED {
        const V dquery = take<V>(by_row + at) * load<V>(att + at);
        simd::add_to(dq + at, dquery);
        if (dtype) simd::add_to(dtype + at, dquery);
      });
    }
  }

  const SetProblem& problem_;
  PartGradients<T>& part_;
  const SetInputs& grads_;
  TileScores<T, Score> scores_;
  RowTable<T> dmembers_, dedges_;
  Buffer<T> gated_;      // The current segment's gradient of q, before its factor att.
  Buffer<T> discarded_;  // The row that padding adds to.
};

}  // namespace hopgt
