// Sums a parameter's gradient over all time steps, accurately and in a fixed order.
#pragma once

#include <vector>

#include "cpu/scans/sequences/tile.h"

namespace hopgt {

// A sum of very many vectors. Kahan's correction keeps its error that of a short one.
template <class V>
struct LongSum {
  V value{}, excess{};

  void add(V term) {
    const V corrected = term - excess, sum = value + corrected, error = (sum - value) - corrected;
    excess = error - error == 0 ? error : V{};  // An infinite sum must not turn into NaN.
    value = sum;
  }
};

// The gradient of a [d] or [d, n]: a sum over all steps. Each span of steps has its own part, and
// the parts are added in order. It does nothing for a tensor of another rank.
template <class V>
class ParameterSum {
 public:
  ParameterSum(const View& grad, int64_t spans, const std::vector<Channels>& blocks)
      : grad_(grad),
        spans_(spans),
        blocks_(blocks),
        rows_(grad.rank == 1   ? 1
              : grad.rank == 2 ? grad.shape[1]
                               : 0),
        parts_(spans * blocks.size() * rows_) {}

  // Takes terms[row * stride], and leaves zeros.
  void take(int64_t span, int64_t block, V* terms, int64_t stride = 1) {
    for (int64_t row = 0; row < rows_; ++row) {
      part(span, block)[row].add(std::exchange(terms[row * stride], V{}));
    }
  }

  void store() {
    std::vector<V> total(rows_);
    for (size_t block = 0; rows_ && block < blocks_.size(); ++block) {
      std::fill(total.begin(), total.end(), V{});
      for (int64_t span = 0; span < spans_; ++span) {
        for (int64_t row = 0; row < rows_; ++row) total[row] += part(span, block)[row].value;
      }
      store_parameter(grad_, blocks_[block], total.data());
    }
  }

 private:
  LongSum<V>* part(int64_t span, int64_t block) {
    return parts_.data() + (span * blocks_.size() + block) * rows_;
  }

  const View& grad_;
  int64_t spans_;
  const std::vector<Channels>& blocks_;
  int64_t rows_;
  std::vector<LongSum<V>> parts_;
};

}  // namespace hopgt
