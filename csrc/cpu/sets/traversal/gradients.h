// The buffers to which one part (a thread's share of the pairs) adds its gradients.
#pragma once

#include <memory>
#include <span>
#include <utility>

#include "cpu/sets/traversal/plan.h"
#include "cpu/simd/chunks.h"

namespace hopgt {

// One part's gradient of a table that all pairs share. Millions of terms would drift in float32,
// so recent ones are moved into float64 from time to time.
template <class T>
class SharedGradient {
 public:
  explicit SharedGradient(const View& grad)
      : output_(grad.at<T>()), view_(grad), recent_(grad.numel()), total_(grad.numel()) {
    view_.pointer = recent_.data();
  }

  const View& view() const { return view_; }
  Rows<T> rows(int64_t head = 0, int64_t channel = 0) { return Rows<T>(view_, head, channel); }

  void count_pairs(int64_t pairs, int64_t channels) {
    pending_ += pairs;
    if (pending_ > 4096 && pending_ * channels > 8 * std::ssize(total_)) settle();
  }

  void add_to_output() {
    settle();
    for (size_t i = 0; i < total_.size(); ++i) output_[i] += static_cast<T>(total_[i]);
  }

 private:
  void settle() {
    for (size_t i = 0; i < total_.size(); ++i) total_[i] += std::exchange(recent_.data()[i], T{0});
    pending_ = 0;
  }

  T* output_;
  View view_;
  Buffer<T> recent_;
  std::vector<double> total_;
  int64_t pending_ = 0;
};

struct Saved {
  View z, statistics, dz;
  std::vector<float> means;  // dz · z as [sets, H], for blocks.
};

template <class T>
class alignas(64) PartGradients {
 public:
  PartGradients(const SetProblem& problem, const Plan& plan, int part, const Saved& saved,
                const SetInputs& all)
      : saved(saved),
        all(all),
        att(all.att),
        type_emb(all.type_emb),
        edge_table(problem.labels.edge_type || problem.inputs.edge_attr ? all.edge_emb : View{}),
        borrowed_row_(part && plan.split != Plan::Split::kColumns
                          ? plan.spans[part].from.set / plan.sets_per_row
                          : -1),
        borrowed_q_(all.att.numel()) {
    const auto copy = [&](View& grad, int64_t first_row, int64_t end_row) {
      if (!grad) return;
      const int64_t first = first_row * grad.stride[0], end = end_row * grad.stride[0];
      // Only the pages of these rows are ever touched.
      auto& memory = memory_.emplace_back(std::make_unique_for_overwrite<T[]>(grad.numel() + 16));
      T* const aligned = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 64 / sizeof(T);
      copies.push_back({{aligned + first, aligned + end}, grad.at<T>() + first});
      grad.pointer = aligned;
    };
    if (part && plan.split == Plan::Split::kColumns) {
      copy(this->all.q, 0, all.q.shape[0]);
    } else if (part && plan.split == Plan::Split::kRowsAndCopies) {
      const auto [first, end] = plan.member_ranges[part];
      copy(this->all.v, first, end);
      all.v.pointer == all.k.pointer ? void(this->all.k = this->all.v)
                                     : copy(this->all.k, first, end);
    }
  }

  T* q(int64_t row, int64_t head = 0) {
    return row == borrowed_row_ ? borrowed_q_.data() + head * all.q.shape[2]
                                : all.q.at<T>(row, head);
  }

  void count_pairs(int64_t pairs) {
    for (auto* table : {&att, &type_emb, &edge_table})
      table->count_pairs(pairs, std::ssize(borrowed_q_));
  }

  void merge() {
    for (auto* table : {&att, &type_emb, &edge_table}) table->add_to_output();
    if (borrowed_row_ < 0 || !all.q) return;
    for (size_t i = 0; i < borrowed_q_.size(); ++i) all.q.at<T>(borrowed_row_)[i] += borrowed_q_[i];
  }

  // The part of a copy that this part can touch. It is not cleared yet.
  struct Copy {
    std::span<T> values;
    T* output;
  };

  std::vector<Copy> copies;
  const Saved& saved;
  SetInputs all;  // The outputs, or this part's copies of them.
  SharedGradient<T> att, type_emb, edge_table;

 private:
  const int64_t borrowed_row_;  // An earlier part may have pairs of this row too.
  std::vector<T> borrowed_q_;
  std::vector<std::unique_ptr<T[]>> memory_;
};

}  // namespace hopgt
