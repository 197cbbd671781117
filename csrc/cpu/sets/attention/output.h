// An online softmax: each set keeps its highest score so far, and its sums relative to that.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/sets/attention/plan.h"
#include "cpu/simd/chunks.h"

namespace hopgt {

template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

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

// The states of the sets that one part of the plan adds to.
template <class T>
class alignas(64) PartOutput {
 public:
  PartOutput(const Attention& problem, const Plan& plan, int part, const View& z,
             const View& softmax)
      : counts_(problem.sets.counts.at<int64_t>()),
        heads_(problem.inputs.v.shape[1]),
        width_(problem.inputs.v.shape[2]),
        all_{z.at<T>(), softmax.at<T>()},
        borrowed_set_(plan.spans[part].from.offset ? plan.spans[part].from.set : -1),
        borrowed_(heads_ * (width_ + 2)),
        cleared_(plan.spans[part].from.set + (borrowed_set_ >= 0)),
        end_(plan.spans[part].to.set + (plan.spans[part].to.offset > 0)) {
    if (part && plan.split == Plan::Split::kColumns) {
      copy_.grow(z.numel() + softmax.numel());
      all_ = {copy_.data(), copy_.data() + z.numel()};
    }
    clear(state(borrowed_set_), 1);
  }

  State<T> state(int64_t set) {
    if (set != borrowed_set_) [[likely]]
      return shared_state(set);
    return {borrowed_.data(), borrowed_.data() + heads_ * width_};
  }

  // Sets are cleared just before their first tile, so that z is fetched from memory only once.
  void clear_until(int64_t set) {
    set = std::min(set, end_);
    if (set <= cleared_) return;
    clear(shared_state(cleared_), set - cleared_);
    cleared_ = set;
  }

  // Adds this part's share of a set that an earlier part began.
  void merge_borrowed() {
    if (borrowed_set_ >= 0) merge(state(borrowed_set_), shared_state(borrowed_set_));
  }

  // These two are for the first part, whose states are the outputs, once all parts are done.
  void merge_copy(const PartOutput& other, int64_t first, int64_t end) {
    for (int64_t set = first; set < end; ++set) merge(other.shared_state(set), shared_state(set));
  }

  void normalise(int64_t first, int64_t end) {
    for (int64_t set = first; set < end; ++set) {
      if (counts_[set] == 0) continue;
      const State<T> done = shared_state(set);
      for (int64_t head = 0; head < heads_; ++head) {
        const T scale = 1 / done.softmax[2 * head + 1];
        for (int64_t i = 0; i < width_; ++i) done.z[head * width_ + i] *= scale;
      }
    }
  }

 private:
  void merge(State<T> from, State<T> into) const {
    for (int64_t head = 0; head < heads_; ++head) {
      into.raise_highest(head, width_, from.softmax[2 * head]);
      from.raise_highest(head, width_, into.softmax[2 * head]);
      into.softmax[2 * head + 1] += from.softmax[2 * head + 1];
    }
    for (int64_t i = 0; i < heads_ * width_; ++i) into.z[i] += from.z[i];
  }

  State<T> shared_state(int64_t set) const {
    return {all_.z + set * heads_ * width_, all_.softmax + set * heads_ * 2};
  }

  void clear(State<T> first, int64_t sets) {
    std::fill_n(first.z, sets * heads_ * width_, T{0});
    for (int64_t i = 0; i < sets * heads_; ++i) {
      first.softmax[2 * i] = kLowest<T>;
      first.softmax[2 * i + 1] = 0;
    }
  }

  const int64_t* counts_;
  const int64_t heads_, width_;
  State<T> all_;  // The outputs, or this part's copy of them.
  const int64_t borrowed_set_;
  std::vector<T> borrowed_;
  int64_t cleared_;
  const int64_t end_;  // Of the sets that begin in this part.
  Buffer<T> copy_;
};

}  // namespace hopgt
