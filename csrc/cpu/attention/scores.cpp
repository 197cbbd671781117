#include "cpu/attention/scores.h"

namespace hopgt {
namespace {

template <class V, int N, bool Edges, bool Leaky, class T>
void add_scores(const Attention& problem, const Tile& tile, int64_t head, int64_t channel,
                T* __restrict score) {
  using C = Chunk<V, N>;
  const AttentionInputs& in = problem.inputs;
  const Rows<T> q(in.q, head, channel), k(in.k, head, channel);
  const Rows<T> type_emb(in.type_emb, head, channel), edge_emb(in.edge_emb, head, channel);
  const C att = C::load(in.att.at<T>(head) + channel);
  const T slope = static_cast<T>(problem.settings.negative_slope);
  for (const Segment segment : tile.segments()) {
    const C query = load_query<C>(q, type_emb, segment);
    for (int first = segment.begin; first < segment.end(); first += kGroup) {
      V sums[kGroup];
      HOPGT_UNROLL
      for (int j = 0; j < kGroup; ++j) {
        const T* key = k[tile.member[first + j]];
        for (int i = 0; i < N; ++i) {
          // Adding first costs one operation more than max(k, -q), and does not cancel.
          V x = query[i] + C::load(key, i);
          if constexpr (Edges) x += C::load(edge_emb[tile.edge_row[first + j]], i);
          x = Leaky ? (x > 0 ? x : x * slope) : simd::max(V{}, x);
          sums[j] = i ? sums[j] + att[i] * x : att[i] * x;
        }
      }
      simd::add_to(score + first, sum_each(sums));
    }
  }
}

}  // namespace

template <class T>
void compute_scores(const Attention& problem, const Tile& tile, int64_t head, T* score) {
  std::fill_n(score, tile.size, T{0});
  const bool edges = tile.has_edges && problem.inputs.edge_emb;
  const bool leaky = problem.settings.negative_slope != 0;
  for_each_chunk<T, 4>(problem.inputs.k.shape[2], [&]<class V, int N>(int64_t channel) {
    const auto add = edges   ? add_scores<V, N, true, true, T>
                     : leaky ? add_scores<V, N, false, true, T>
                             : add_scores<V, N, false, false, T>;
    add(problem, tile, head, channel, score);
  });
}

template void compute_scores(const Attention&, const Tile&, int64_t, float*);
template void compute_scores(const Attention&, const Tile&, int64_t, double*);

}  // namespace hopgt
