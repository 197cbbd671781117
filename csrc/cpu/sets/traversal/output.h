// The running results of the sets of one part (a thread's share of the pairs).
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/sets/traversal/plan.h"
#include "cpu/simd/chunks.h"

namespace hopgt {

// One set's values, [H, Dv], and what else its reduction keeps.
template <class T>
struct State {
  T *z, *statistics;
};

// `Reduction` has clear(state, sets), merge(from, into) and finish(state, is_empty).
template <class T, class Reduction>
class alignas(64) PartOutput {
 public:
  PartOutput(const SetProblem& problem, const Plan& plan, int part, const SetOutputs& outputs)
      : reduction(problem),
        problem_(problem),
        outputs_(outputs),
        width_(outputs.z.shape[2] * outputs.z.shape[3]),
        statistics_(outputs.statistics.shape[2] * outputs.statistics.shape[3]),
        all_{outputs.z.at<T>(), outputs.statistics.at<T>()},
        borrowed_set_(plan.spans[part].from.offset ? plan.spans[part].from.set : -1),
        borrowed_(width_ + statistics_),
        cleared_(plan.spans[part].from.set + (borrowed_set_ >= 0)),
        finished_(cleared_),
        in_order_(plan.in_order),
        end_(plan.spans[part].to.set + (plan.spans[part].to.offset > 0)) {
    if (part && plan.split == Plan::Split::kColumns) {
      copy_.grow(outputs.z.numel() + outputs.statistics.numel());
      all_ = {copy_.data(), copy_.data() + outputs.z.numel()};
    }
    reduction.clear(state(borrowed_set_), 1);
  }

  State<T> state(int64_t set) {
    if (set != borrowed_set_) [[likely]]
      return shared_state(set);
    return {borrowed_.data(), borrowed_.data() + width_};
  }

  // Sets are cleared just before their first tile, so that z is fetched from memory only once.
  // Those of the tile before, but for its last, are finished while they are still in the cache.
  void clear_until(int64_t set) {
    if (in_order_) finish_until(cleared_ - 1);
    set = std::min(set, end_);
    if (set <= cleared_) return;
    reduction.clear(shared_state(cleared_), set - cleared_);
    cleared_ = set;
  }

  // For the sets that begin in this part, once no other has a share of them.
  void finish_until(int64_t set) {
    set = std::clamp(set, finished_, std::max(end_, finished_));
    finish(std::exchange(finished_, set), set);
  }

  // Adds this part's share of a set that an earlier part began.
  void merge_borrowed() {
    if (borrowed_set_ >= 0) reduction.merge(state(borrowed_set_), shared_state(borrowed_set_));
  }

  // These two are for the first part, whose states are the outputs, once all parts are done.
  void merge_copy(const PartOutput& other, int64_t first, int64_t end) {
    for (int64_t set = first; set < end; ++set)
      reduction.merge(other.shared_state(set), shared_state(set));
  }

  void finish(int64_t first, int64_t end) {
    const int64_t *counts = problem_.sets.counts.at<int64_t>(), width = width_;
    const View& bias = outputs_.bias;
    for (int64_t set = first; set < end; ++set) {
      const State<T> done = shared_state(set);
      reduction.finish(done, counts[set] == 0 && set >= problem_.settings.loops);
      T* const result = outputs_.result.at<T>() + set * width;
      if (bias) {
        const T* const added = bias.at<T>() + (bias.numel() == width ? 0 : set * width);
        std::transform(done.z, done.z + width, added, result, std::plus{});
      } else if (result != done.z) {
        std::copy_n(done.z, width, result);
      }
    }
  }

  const Reduction reduction;

 private:
  State<T> shared_state(int64_t set) const {
    return {all_.z + set * width_, all_.statistics + set * statistics_};
  }

  const SetProblem& problem_;
  const SetOutputs& outputs_;
  const int64_t width_, statistics_;  // Values in each set.
  State<T> all_;                      // The outputs, or this part's copy of them.
  const int64_t borrowed_set_;
  std::vector<T> borrowed_;
  int64_t cleared_;
  int64_t finished_;
  const bool in_order_;
  const int64_t end_;  // Of the sets that begin in this part.
  Buffer<T> copy_;
};

}  // namespace hopgt
