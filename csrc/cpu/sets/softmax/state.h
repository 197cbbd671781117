// An online softmax: each set keeps its highest score so far, and its sums relative to that.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/sets/traversal/output.h"

namespace hopgt {

template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

// The statistics are [H] pairs of (highest score, sum).
template <class T>
class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(const SetProblem& problem)
      : heads_(problem.inputs.v.shape[1]), width_(problem.inputs.v.shape[2]) {}

  void raise_highest(State<T> state, int64_t head, T highest) const {
    T &old = state.statistics[2 * head], &sum = state.statistics[2 * head + 1];
    if (sum != 0 && highest > old) {
      const T shrink = std::exp(old - highest);
      sum *= shrink;
      for (int64_t i = 0; i < width_; ++i) state.z[head * width_ + i] *= shrink;
    }
    old = std::max(old, highest);
  }

  void clear(State<T> first, int64_t sets) const {
    std::fill_n(first.z, sets * heads_ * width_, T{0});
    for (int64_t i = 0; i < sets * heads_; ++i) {
      first.statistics[2 * i] = kLowest<T>;
      first.statistics[2 * i + 1] = 0;
    }
  }

  void merge(State<T> from, State<T> into) const {
    for (int64_t head = 0; head < heads_; ++head) {
      raise_highest(into, head, from.statistics[2 * head]);
      raise_highest(from, head, into.statistics[2 * head]);
      into.statistics[2 * head + 1] += from.statistics[2 * head + 1];
    }
    for (int64_t i = 0; i < heads_ * width_; ++i) into.z[i] += from.z[i];
  }

  void finish(State<T> state, bool is_empty) const {
    for (int64_t head = 0; !is_empty && head < heads_; ++head) {
      const T scale = 1 / state.statistics[2 * head + 1];
      for (int64_t i = 0; i < width_; ++i) state.z[head * width_ + i] *= scale;
    }
  }

 private:
  const int64_t heads_, width_;
};

template <class T>
using SoftmaxOutput = PartOutput<T, OnlineSoftmax<T>>;

}  // namespace hopgt
