#include "cpu/sets/attention/scores.h"

#include "random.h"

namespace hopgt {

using simd::load;

template <class T>
TileScores<T>::TileScores(const Attention& problem)
    : features(problem.inputs),
      problem_(problem),
      heads_(problem.inputs.k.shape[1]),
      width_(problem.inputs.k.shape[2]),
      q_(problem.inputs.q),
      type_emb_(problem.inputs.type_emb),
      shared_(problem.inputs.v.pointer == problem.inputs.k.pointer &&
              problem.inputs.v.stride[0] == problem.inputs.k.stride[0]),
      zeros_(widest_row(problem.inputs)),
      query_(heads_ * width_) {}

template <class T>
void TileScores<T>::compute(const Tile& tile) {
  score_.grow(tile.size * heads_);
  const AttentionInputs& in = problem_.inputs;
  const bool edges = tile.has_edges && in.edge_emb;
  keys_.find(in.k, tile, tile.member, zeros_.data());
  if (!shared_) values_.find(in.v, tile, tile.member, zeros_.data());
  if (edges)
    edges_.find(in.edge_attr ? in.edge_attr : in.edge_emb, tile, tile.edge_row, zeros_.data());
  with_width<T>(width_, [&](auto width) {
    edges ? compute_scores<true>(tile, width) : compute_scores<false>(tile, width);
  });
  if (problem_.labels.seed) draw_dropout(tile);
}

template <class T>
template <bool Edges, class Width>
void TileScores<T>::compute_scores(const Tile& tile, Width width) {
  const AttentionInputs& in = problem_.inputs;
  const auto k = keys();
  const auto rows = edges<Edges>();
  const T* att = in.att.at<T>();
  const T slope = static_cast<T>(problem_.settings.negative_slope);
  const int64_t heads = heads_;
  for (const Segment& current : tile.segments()) {
    const Segment segment = current;
    prefetch_row(q_[tile.ahead(current).row], heads * width);
    const T* q = query(segment);
    for (int first = segment.begin; first < segment.end(); first += kGroup) {
      GroupRows<T> key = k(first), edge = {};
      if (Edges) edge = in.edge_attr ? features.embed(rows(first)) : rows(first);
      const auto padding = is_padding<T>(tile, first);
      T* scores = score(first);
      for (int64_t head = 0; head < heads; ++head) {
        const auto add = [&]<class V>(int64_t at, V* sums) HOPGT_INLINED {
          for (int j = 0; j < kGroup; ++j) {
            V x = load<V>(q + at) + load<V>(key[j] + at);
            if constexpr (Edges) x += load<V>(edge[j] + at);
            sums[j] += load<V>(att + at) * (x > 0 ? x : x * slope);
          }
        };
        const PerPair<T> sum = sum_over<T>(head, width, add);
        simd::store(scores + kGroup * head, padding ? simd::splat<PerPair<T>>(-INFINITY) : sum);
      }
    }
  }
}

template <class T>
void TileScores<T>::draw_dropout(const Tile& tile) {
  factor_.grow(tile.size * heads_);
  const auto* ids =
      tile.has_edges ? tile.dropout_id : reinterpret_cast<const uint32_t*>(tile.member);
  const int64_t seed = *problem_.labels.seed.at<int64_t>(), heads = heads_;
  const AttentionSettings settings = problem_.settings;
  T* factors = factor(0);
  for (const Segment segment : tile.segments()) {
    for (int64_t head = 0; head < heads; ++head) {
      const uint32_t stream = random_stream(seed, segment.row, head);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        const auto kept =
            random_bits(stream, load<PerPair<uint32_t>>(ids + first)) >= settings.drop_below;
        simd::store(
            factors + first * heads + kGroup * head,
            __builtin_convertvector(-kept, PerPair<T>) * static_cast<T>(settings.kept_scale));
      }
    }
  }
}

template class TileScores<float>;
template class TileScores<double>;

}  // namespace hopgt
