// An online softmax: each set keeps its highest score so far, and its sums relative to that.
#include <limits>

#include "cpu/attention/scores.h"
#include "cpu/parallel.h"

namespace hopgt {
namespace {

// One set's running state: z is [H, Dv], and softmax is [H] pairs of (highest score, sum).
template <class T>
struct State {
  T *z, *softmax;

  void raise_highest(int64_t head, int64_t width, T highest) const {
    T &old = softmax[2 * head], &sum = softmax[2 * head + 1];
    if (sum != 0 && highest > old) {
      const T shrink = std::exp(old - highest);
      sum *= shrink;
      for (int64_t i = 0; i < width; ++i) z[head * width + i] *= shrink;
    }
    old = std::max(old, highest);
  }
};

template <class T>
class Forward {
  using Vector = simd::Vec<T>;
  static constexpr T kLowest = std::numeric_limits<T>::lowest();

 public:
  Forward(const Attention& problem, const Plan& plan, int part, const View& z, const View& softmax)
      : problem_(problem),
        heads_(problem.inputs.v.shape[1]),
        width_(problem.inputs.v.shape[2]),
        all_{z.at<T>(), softmax.at<T>()},
        borrowed_set_(plan.cuts[part].offset ? plan.cuts[part].set : -1),
        borrowed_(heads_ * (width_ + 2)),
        cleared_(plan.cuts[part].set + (borrowed_set_ >= 0)),
        end_(plan.cuts[part + 1].set + (plan.cuts[part + 1].offset > 0)),
        first_(cleared_) {
    clear(state(borrowed_set_), 1);
  }

  void add(const Tile& tile) {
    clear_until(std::ranges::max(tile.segments(), {}, &Segment::set).set + 1);
    for (int64_t head = 0; head < heads_; ++head) {
      compute_scores(problem_, tile, head, score_);
      compute_weights(tile, head);
      if (problem_.labels.seed) {
        draw_dropout(problem_, tile, head, score_);
        for (int i = 0; i < tile.size; ++i) weight_[i] *= score_[i];
      }
      for_each_chunk<T, 4>(
          width_, [&]<class V, int N>(int64_t channel) { add_values<V, N>(tile, head, channel); });
    }
  }

  // Sets are cleared just before their first tile, so that z is fetched from memory only once.
  void clear_until(int64_t set) {
    set = std::min(set, end_);
    if (set <= cleared_) return;
    clear(shared_state(cleared_), set - cleared_);
    cleared_ = set;
  }

  // Adds this part's share of a set that an earlier part began.
  void merge() {
    if (borrowed_set_ < 0) return;
    const State<T> ours = state(borrowed_set_), theirs = shared_state(borrowed_set_);
    for (int64_t head = 0; head < heads_; ++head) {
      theirs.raise_highest(head, width_, ours.softmax[2 * head]);
      ours.raise_highest(head, width_, theirs.softmax[2 * head]);
      theirs.softmax[2 * head + 1] += ours.softmax[2 * head + 1];
    }
    for (int64_t i = 0; i < heads_ * width_; ++i) theirs.z[i] += ours.z[i];
  }

  void normalise() {
    for (int64_t set = first_; set < end_; ++set) {
      if (problem_.sets.counts.template at<int64_t>()[set] == 0) continue;
      const State<T> done = shared_state(set);
      for (int64_t head = 0; head < heads_; ++head) {
        const T scale = 1 / done.softmax[2 * head + 1];
        for (int64_t i = 0; i < width_; ++i) done.z[head * width_ + i] *= scale;
      }
    }
  }

 private:
  State<T> shared_state(int64_t set) const {
    return {all_.z + set * heads_ * width_, all_.softmax + set * heads_ * 2};
  }

  HOPGT_INLINE State<T> state(int64_t set) {
    if (set != borrowed_set_) [[likely]]
      return shared_state(set);
    return {borrowed_.data(), borrowed_.data() + heads_ * width_};
  }

  void clear(State<T> first, int64_t sets) {
    std::fill_n(first.z, sets * heads_ * width_, T{0});
    for (int64_t i = 0; i < sets * heads_; ++i) {
      first.softmax[2 * i] = kLowest;
      first.softmax[2 * i + 1] = 0;
    }
  }

  // A segment's last vector overhangs the next segment, which then overwrites it.
  void compute_weights(const Tile& tile, int64_t head) {
    for (const Segment segment : tile.segments()) {
      Vector highest = simd::splat<Vector>(kLowest);
      for (int i = segment.begin; i < segment.padded_end(); i += simd::kLanes<T>) {
        const Vector higher = simd::max(simd::load<Vector>(score_ + i), highest);
        highest = in_segment<Vector>(segment, i) ? higher : highest;
      }
      state(segment.set).raise_highest(head, width_, simd::reduce_max(highest));
    }
    for (const Segment segment : tile.segments()) {
      T* softmax = state(segment.set).softmax + 2 * head;
      const T highest = softmax[0];
      Vector sum{};
      for (int i = segment.begin; i < segment.padded_end(); i += simd::kLanes<T>) {
        Vector weight = simd::exp(simd::load<Vector>(score_ + i) - highest);
        weight = in_segment<Vector>(segment, i) ? weight : Vector{};
        simd::store(weight_ + i, weight);
        sum += weight;
      }
      softmax[1] += simd::reduce_sum(sum);
    }
  }

  template <class V, int N>
  void add_values(const Tile& tile, int64_t head, int64_t channel) {
    using C = Chunk<V, N>;
    const Rows<T> v(problem_.inputs.v, head, channel);
    for (const Segment segment : tile.segments()) {
      C sums[2] = {};  // Two, to cover the latency of an FMA.
      for (int first = segment.begin; first < segment.end(); first += kGroup) {
#pragma GCC unroll 4
        for (int j = 0; j < kGroup; ++j) {
          const T* value = v[tile.member[first + j]];
          for (int i = 0; i < N; ++i) sums[j % 2][i] += weight_[first + j] * C::load(value, i);
        }
      }
      T* z = state(segment.set).z + head * width_ + channel;
      for (int i = 0; i < N; ++i) C::add(z, i, sums[0][i] + sums[1][i]);
    }
  }

  const Attention& problem_;
  const int64_t heads_, width_;
  const State<T> all_;
  const int64_t borrowed_set_;
  std::vector<T> borrowed_;
  int64_t cleared_;
  const int64_t end_, first_;  // The sets that begin in this part.
  alignas(64) T score_[Tile::kCapacity] = {};
  alignas(64) T weight_[Tile::kCapacity];
};

}  // namespace

void attention_forward(const Attention& problem, View z, View softmax, int threads) {
  const Plan plan(problem, threads);
  with_real_type(z, [&]<class T>(T) {
    std::vector<std::unique_ptr<Forward<T>>> parts(plan.parts());
    parallel_for(plan.parts(), threads, [&](int64_t part, int) {
      parts[part] = std::make_unique<Forward<T>>(problem, plan, part, z, softmax);
      for_each_tile(problem, plan, part, kAnyOwner,
                    [&](const Tile& tile) { parts[part]->add(tile); });
      parts[part]->clear_until(problem.sets.counts.numel());
    });
    for (const auto& part : parts) part->merge();
    parallel_for(plan.parts(), threads, [&](int64_t part, int) { parts[part]->normalise(); });
  });
}

}  // namespace hopgt
