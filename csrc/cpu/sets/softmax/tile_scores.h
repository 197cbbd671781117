// The scores of a tile. Forward and backward run this same compiled code, so backward recomputes
// exactly the scores that forward had.
#pragma once

#include "cpu/sets/softmax/edge_features.h"
#include "cpu/simd/transpose.h"
#include "random.h"

namespace hopgt {

inline int64_t widest_row(const SetInputs& in) {
  return std::max({in.att.numel(), in.v.shape[1] * in.v.shape[2], in.edge_attr.shape[1]});
}

// A term's gradients. That of q still lacks its factor att, which is applied once for each set.
template <class V>
struct TermGradients {
  V q, key, att;
};

// A head of one channel fills no vector, so there the lanes are heads.
template <class Width>
constexpr bool kLanesAreHeads = std::is_same_v<Width, std::integral_constant<int64_t, 1>>;

template <class T, class Score>
class TileScores {
 public:
  explicit TileScores(const SetProblem& problem);

  // Fills `score`, with -inf for padding, and `factor` where there is dropout.
  void compute(const Tile& tile);

  // Replaces each score with exp(score - highest), where softmax(set) is [H] pairs of (highest, _).
  void exponentiate(const Tile& tile, auto softmax) {
    const int64_t heads = heads_;
    for (const Segment segment : tile.segments()) {
      const T* state = softmax(segment.set);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        T* group = score(first);
        for (int64_t head = 0; head < heads; ++head)
          simd::add_to(group + kGroup * head, simd::splat<PerPair<T>>(-state[2 * head]));
      }
    }
    for (T *at = score(0), *end = score(tile.size); at < end; at += simd::kLanes<T>)
      simd::store(at, simd::exp(simd::load<simd::Vec<T>>(at)));
  }

  // q plus the segment's type embedding, valid until the next call.
  HOPGT_INLINE const T* query(const Segment& segment) {
    const T* row = q_[segment.row];
    if (!type_emb_) return row;
    const T* type = type_emb_[segment.type_pair];
    T* sum = query_.data();
    for_each_vector<T>(0, heads_ * width_, [&]<class V>(int64_t at) HOPGT_INLINED {
      simd::store(sum + at, simd::load<V>(row + at) + simd::load<V>(type + at));
    });
    return sum;
  }

  // [H, kGroup] each, for the group that starts at the pair `first`.
  T* score(int first) { return score_.data() + first * heads_; }
  T* factor(int first) { return factor_.data() + first * heads_; }  // What dropout multiplies by.

  // Of the tile that was computed: the rows of k, of v, and of `edge_attr` or else `edge_emb`.
  auto keys() const { return keys_.read(); }
  auto values() const { return (shared_ ? keys_ : values_).read(); }
  template <bool Edges>
  auto edges() const {
    return Edges ? edges_.read() : typename RowTable<T>::Reader{};
  }

  // Of a group, from those rows. Valid until the next call.
  HOPGT_INLINE GroupRows<T> embeddings(GroupRows<T> rows) {
    return problem_.inputs.edge_attr ? features.embed(rows) : rows;
  }

  // Calls body(whether the tile's edges add to the values, as a constant).
  void with_edge_values(const Tile& tile, auto body) const {
    if constexpr (Score::kEdgeInValues) {
      if (tile.has_edges && problem_.inputs.edge_emb) return body(std::true_type{});
    }
    body(std::false_type{});
  }

  EdgeFeatures<T> features;

 private:
  template <bool Edges, class Width>
  [[gnu::noinline]] void compute_scores(const Tile& tile, Width width);
  void draw_dropout(const Tile& tile);

  const SetProblem& problem_;
  const int64_t heads_, width_;
  const Rows<T> q_, type_emb_;
  const bool shared_;  // Whether v is k.
  RowTable<T> keys_, values_, edges_;
  Buffer<T> zeros_, query_, score_, factor_;
};

template <class T, class Score>
TileScores<T, Score>::TileScores(const SetProblem& problem)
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

template <class T, class Score>
void TileScores<T, Score>::compute(const Tile& tile) {
  score_.grow(tile.size * heads_);
  factor_.grow(tile.size * heads_);
  const SetInputs& in = problem_.inputs;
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

template <class T, class Score>
template <bool Edges, class Width>
void TileScores<T, Score>::compute_scores(const Tile& tile, Width width) {
  const SetInputs& in = problem_.inputs;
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
      if (Edges) edge = embeddings(rows(first));
      const auto padding = is_padding<T>(tile, first);
      T* scores = score(first);
      const auto term = [&]<class V>(int j, int64_t at, V) HOPGT_INLINED {
        V of_member = simd::load<V>(key[j] + at);
        if constexpr (Edges) of_member += simd::load<V>(edge[j] + at);
        return Score::term(simd::load<V>(q + at), of_member, simd::load<V>(att + at), slope);
      };
      const auto store = [&](int64_t head, PerPair<T> sum) HOPGT_INLINED {
        simd::store(scores + kGroup * head, padding ? simd::splat<PerPair<T>>(-INFINITY) : sum);
      };
      int64_t head = 0;
      for (; kLanesAreHeads<Width> && head + kGroup <= heads; head += kGroup) {
        PerPair<T> terms[kGroup];
        for (int j = 0; j < kGroup; ++j) terms[j] = term(j, head, PerPair<T>{});
        simd::transpose(terms);
        for (int i = 0; i < kGroup; ++i) store(head + i, terms[i]);
      }
      for (; head < heads; ++head) {
        store(head, sum_over<T>(head, width, [&]<class V>(int64_t at, V* sums) HOPGT_INLINED {
                for (int j = 0; j < kGroup; ++j) sums[j] += term(j, at, V{});
              }));
      }
    }
  }
}

template <class T, class Score>
void TileScores<T, Score>::draw_dropout(const Tile& tile) {
  const auto* ids =
      tile.has_edges ? tile.dropout_id : reinterpret_cast<const uint32_t*>(tile.member);
  const int64_t seed = *problem_.labels.seed.at<int64_t>(), heads = heads_;
  const uint32_t drop_below = problem_.settings.drop_below;
  const T kept_scale = static_cast<T>(problem_.settings.kept_scale);
  T* factors = factor(0);
  for (const Segment segment : tile.segments()) {
    for (int64_t head = 0; head < heads; ++head) {
      const uint32_t stream = random_stream(seed, segment.row, head);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        const auto kept =
            random_bits(stream, simd::load<PerPair<uint32_t>>(ids + first)) >= drop_below;
        simd::store(factors + first * heads + kGroup * head,
                    __builtin_convertvector(-kept, PerPair<T>) * kept_scale);
      }
    }
  }
}

}  // namespace hopgt
