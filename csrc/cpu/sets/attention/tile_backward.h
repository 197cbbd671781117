#pragma once

#include "cpu/sets/attention/gradients.h"
#include "cpu/sets/attention/scores.h"

namespace hopgt {

template <class T>
class TileBackward {
 public:
  TileBackward(const Attention& problem, PartGradients<T>& part)
      : problem_(problem),
        part_(part),
        grads_(part.all),
        scores_(problem),
        gated_(grads_.att.numel()),
        discarded_(widest_row(grads_)) {}

  void add(const Tile& tile) {
    scores_.compute(tile);
    scores_.exponentiate(
        tile, [softmax = Rows<T>(part_.saved.softmax)](int64_t set) { return softmax[set]; });
    with_width<T>(grads_.v.shape[2], [&](auto width) {
      problem_.labels.seed ? through_values<true>(tile, width) : through_values<false>(tile, width);
    });
    with_width<T>(grads_.k.shape[2], [&](auto width) {
      const bool edges = tile.has_edges && grads_.edge_emb;
      edges ? through_scores<true>(tile, width) : through_scores<false>(tile, width);
    });
    part_.count_pairs(tile.size);
  }

 private:
  // Adds to dv, and replaces the scores with their gradients.
  template <bool Dropout>
  [[gnu::noinline]] void through_values(const Tile& tile, auto width) {
    using simd::load;
    dmembers_.find(grads_.v, tile, tile.member, discarded_.data());
    const auto v = scores_.values(), dv = dmembers_.read();
    const Rows<T> z(part_.saved.z), dz(part_.saved.dz), softmax(part_.saved.softmax);
    const int64_t heads = grads_.v.shape[1];
    for (const Segment& current : tile.segments()) {
      const Segment segment = current;
      prefetch_row(z[tile.ahead(current).set], heads * width);
      prefetch_row(dz[tile.ahead(current).set], heads * width);
      const T *out = z[segment.set], *dout = dz[segment.set], *state = softmax[segment.set];
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        const GroupRows<T> value = v(first), dvalue = dv(first);
        const auto padding = is_padding<T>(tile, first);
        T* score = scores_.score(first);
        const T* factors = Dropout ? scores_.factor(first) : nullptr;
        for (int64_t head = 0; head < heads; ++head) {
          const PerPair<T> weight = load<PerPair<T>>(score + kGroup * head) / state[2 * head + 1];
          const PerPair<T> factor =
              Dropout ? load<PerPair<T>>(factors + kGroup * head) : simd::splat<PerPair<T>>(1);
          const PerPair<T> kept = weight * factor;
          // Subtracting z before the product keeps dscore exact where one member has all the
          // weight.
          const auto add = [&]<class V>(int64_t at, V* sums) HOPGT_INLINED {
            const V mean = load<V>(out + at), upstream = load<V>(dout + at);
            for (int j = 0; j < kGroup; ++j)
              sums[j] += upstream * (load<V>(value[j] + at) * factor[j] - mean);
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
    const AttentionInputs& in = problem_.inputs;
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
      prefetch_row(part_.q(segment.row), heads * width);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        GroupRows<T> key = k(first), dkey = dk(first), edge = {}, dedge = {};
        if (Edges) {
          edge = features ? features->embed(rows(first)) : rows(first);
          dedge = features ? features->gradient() : drows(first);
        }
        const T* dscores = scores_.score(first);
        for (int64_t head = 0; head < heads; ++head) {
          T dscore[kGroup];
          for (int j = 0; j < kGroup; ++j) dscore[j] = dscores[kGroup * head + j];
          for_each_vector<T>(head, width, [&]<class V>(int64_t at) HOPGT_INLINED {
            const V query = load<V>(q + at), weights = load<V>(att + at);
            V gated[kGroup], sum = {};
            for (int j = 0; j < kGroup; ++j) {
              V x = query + load<V>(key[j] + at);
              if constexpr (Edges) x += load<V>(edge[j] + at);
              const V above = simd::splat<V>(dscore[j]);
              gated[j] = x > 0 ? above : above * slope;
              sum += gated[j] * x;
            }
            simd::add_to(datt + at, sum);
            simd::add_to(by_row + at, (gated[0] + gated[1]) + (gated[2] + gated[3]));
            for (int j = 0; j < kGroup; ++j) simd::add_to(dkey[j] + at, gated[j] * weights);
            if constexpr (Edges) {
              for (int j = 0; j < kGroup; ++j) simd::add_to(dedge[j] + at, gated[j] * weights);
            }
          });
        }
        if (features && grads_.edge_attr) features->differentiate_attr(drows(first));
        if (features) features->differentiate_basis(rows(first), part_.edge_table.rows());
      }
      T *dq = part_.q(segment.row), *dtype = dtype_emb ? dtype_emb[segment.type_pair] : nullptr;
      for (int64_t head = 0; head < heads; ++head) {
        for_each_vector<T>(head, width, [&]<class V>(int64_t at) HOPGT_INLINED {
          const V dquery = take<V>(by_row + at) * load<V>(att + at);
          simd::add_to(dq + at, dquery);
          if (dtype) simd::add_to(dtype + at, dquery);
        });
      }
    }
  }

  const Attention& problem_;
  PartGradients<T>& part_;
  const AttentionInputs& grads_;
  TileScores<T> scores_;
  RowTable<T> dmembers_, dedges_;
  Buffer<T> gated_;      // The current segment's sum of dscore leaky_relu'(x).
  Buffer<T> discarded_;  // The row that padding adds to.
};

}  // namespace hopgt
