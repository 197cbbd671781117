// With p the softmax weight of a pair and f its dropout factor,
//   dv += p f dz,    dscore = p dz · (f v - z),    dx = dscore att leaky_relu'(x).
// A part owns its rows of dq. For dk and dv, the parts pass the columns round: in each of as many
// rounds as parts, each takes the columns of another owner. So no thread needs a copy of either.
#include "cpu/attention/scores.h"
#include "cpu/parallel.h"

namespace hopgt {
namespace {

// One part's gradient of a table that all pairs share. Millions of terms would drift in float32,
// so recent ones are moved into float64 from time to time.
template <class T>
class SharedGradient {
 public:
  explicit SharedGradient(const View& grad)
      : grad_(grad), recent_(grad.numel()), total_(grad.numel()) {}

  Rows<T> rows(int64_t head, int64_t channel) {
    View view = grad_;
    view.pointer = recent_.data();
    return {view, head, channel};
  }

  void count_pairs(int64_t pairs, int64_t channels) {
    pending_ += pairs;
    if (pending_ > 4096 && pending_ * channels > 8 * std::ssize(total_)) settle();
  }

  void add_to_output() {
    settle();
    for (size_t i = 0; i < total_.size(); ++i) grad_.at<T>()[i] += static_cast<T>(total_[i]);
  }

 private:
  void settle() {
    for (size_t i = 0; i < total_.size(); ++i) total_[i] += std::exchange(recent_[i], T{0});
    pending_ = 0;
  }

  View grad_;
  std::vector<T> recent_;
  std::vector<double> total_;
  int64_t pending_ = 0;
};

struct Saved {
  View z, softmax, dz;
};

template <class T>
class Backward {
  using Vector = simd::Vec<T>;

 public:
  Backward(const Attention& problem, const Plan& plan, int part, const Saved& saved,
           const AttentionInputs& grads)
      : problem_(problem),
        saved_(saved),
        grads_(grads),
        heads_(grads.q.shape[1]),
        width_(grads.q.shape[2]),
        borrowed_row_(part ? plan.cuts[part].set / plan.sets_per_row : -1),
        borrowed_dq_(heads_ * width_),
        datt_(grads.att),
        dtype_emb_(grads.type_emb),
        dedge_table_(problem.labels.edge_type ? grads.edge_emb : View{}) {}

  void add(const Tile& tile) {
    const bool edges = tile.has_edges && grads_.edge_emb;
    for (int64_t head = 0; head < heads_; ++head) {
      compute_scores(problem_, tile, head, dscore_);
      compute_weights(tile, head);
      if (problem_.labels.seed) draw_dropout(problem_, tile, head, factor_);
      std::fill_n(dscore_, tile.size, T{0});
      for_each_chunk<T, 4>(grads_.v.shape[2], [&]<class V, int N>(int64_t channel) {
        problem_.labels.seed ? through_values<V, N, true>(tile, head, channel)
                             : through_values<V, N, false>(tile, head, channel);
      });
      for (int i = 0; i < tile.size; ++i) dscore_[i] *= weight_[i];
      for_each_chunk<T, simd::kRegisters / 8>(width_, [&]<class V, int N>(int64_t channel) {
        edges ? through_scores<V, N, true>(tile, head, channel)
              : through_scores<V, N, false>(tile, head, channel);
      });
    }
    for (auto* table : {&datt_, &dtype_emb_, &dedge_table_})
      table->count_pairs(tile.size, heads_ * width_);
  }

  void merge() {
    for (auto* table : {&datt_, &dtype_emb_, &dedge_table_}) table->add_to_output();
    if (borrowed_row_ < 0) return;
    for (int64_t i = 0; i < heads_ * width_; ++i)
      grads_.q.at<T>(borrowed_row_)[i] += borrowed_dq_[i];
  }

 private:
  void compute_weights(const Tile& tile, int64_t head) {
    const Rows<T> softmax(saved_.softmax, head, 0);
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
    const Rows<T> z(saved_.z, head, channel), dz(saved_.dz, head, channel);
    for (const Segment segment : tile.segments()) {
      const C out = C::load(z[segment.set]), dout = C::load(dz[segment.set]);
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
        V sums[kGroup];
#pragma GCC unroll 4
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
    const Rows<T> q(in.q, head, channel), dq(grads_.q, head, channel);
    const Rows<T> k(in.k, head, channel), dk(grads_.k, head, channel);
    const Rows<T> type_emb(in.type_emb, head, channel), dtype_emb = dtype_emb_.rows(head, channel);
    const Rows<T> edge_emb(in.edge_emb, head, channel);
    const Rows<T> dedge_emb = problem_.labels.edge_type ? dedge_table_.rows(head, channel)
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
      dquery.add_to(segment.row == borrowed_row_ ? &borrowed_dq_[head * width_ + channel]
                                                 : dq[segment.row]);
      if (dtype_emb) dquery.add_to(dtype_emb[segment.type_pair]);
    }
    datt.add_to(datt_.rows(head, channel)[0]);
  }

  const Attention& problem_;
  const Saved& saved_;
  const AttentionInputs& grads_;
  const int64_t heads_, width_;
  const int64_t borrowed_row_;  // An earlier part may have pairs of this row too.
  std::vector<T> borrowed_dq_;
  SharedGradient<T> datt_, dtype_emb_, dedge_table_;
  alignas(64) T dscore_[Tile::kCapacity] = {};
  alignas(64) T weight_[Tile::kCapacity];
  alignas(64) T factor_[Tile::kCapacity];
};

template <class T>
void clear_share(const View& tensor, int64_t part, int64_t parts) {
  T* data = tensor.at<T>();
  std::fill(data + tensor.numel() * part / parts, data + tensor.numel() * (part + 1) / parts, T{0});
}

}  // namespace

void attention_backward(const Attention& problem, View z, View softmax, View dz,
                        AttentionInputs grads, int threads) {
  const Plan plan(problem, threads);
  const Saved saved{z, softmax, dz};
  with_real_type(z, [&]<class T>(T) {
    std::vector<std::unique_ptr<Backward<T>>> parts(plan.parts());
    parallel_for(plan.parts(), threads, [&](int64_t part, int) {
      parts[part] = std::make_unique<Backward<T>>(problem, plan, part, saved, grads);
      for (const View& grad :
           {grads.q, grads.k, grads.v, grads.att, grads.type_emb, grads.edge_emb}) {
        clear_share<T>(grad, part, plan.parts());
      }
    });
    for (int round = 0; round < plan.parts(); ++round) {
      parallel_for(plan.parts(), threads, [&](int64_t part, int) {
        for_each_tile(problem, plan, part, (part + round) % plan.parts(),
                      [&](const Tile& tile) { parts[part]->add(tile); });
      });
    }
    for (const auto& part : parts) part->merge();
  });
}

}  // namespace hopgt
