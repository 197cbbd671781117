// What a tile's forward and backward share. Both run the same compiled code, and so see the same
// bits.
#pragma once

#include "cpu/sets/attention/edge_features.h"

namespace hopgt {

inline int64_t widest_row(const AttentionInputs& in) {
  return std::max({in.att.numel(), in.v.shape[1] * in.v.shape[2], in.edge_attr.shape[1]});
}

template <class T>
class TileScores {
 public:
  explicit TileScores(const Attention& problem);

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

  EdgeFeatures<T> features;

 private:
  template <bool Edges, class Width>
  [[gnu::noinline]] void compute_scores(const Tile& tile, Width width);
  void draw_dropout(const Tile& tile);

  const Attention& problem_;
  const int64_t heads_, width_;
  const Rows<T> q_, type_emb_;
  const bool shared_;  // Whether v is k.
  RowTable<T> keys_, values_, edges_;
  Buffer<T> zeros_, query_, score_, factor_;
};

}  // namespace hopgt
