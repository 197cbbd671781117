// The backward pass of Mamba-2's scan. The chunks go from last to first, and each head carries the
// gradient of its state.
//
// A path is the contribution of one step's input to a later output or state. A step's log_decay
// scales every path that passes over it, so its gradient is the sum over those paths. Summing them
// directly, and not as a difference of running sums, stays accurate where the decay is fast.
#include "cpu/pages.h"
#include "cpu/scans/ssd_scan/worker.h"

namespace hopgt {
namespace ssd {
namespace {

template <class T>
class Backward : Worker<T> {
  using W = Worker<T>;
  using typename W::V;
  using W::in, W::p, W::n, W::longest, W::task, W::steps, W::rows_of, W::scaled, W::drive;
  static constexpr int kLanes = simd::kLanes<T>;

 public:
  Backward(const SsdTensors& in, int64_t heads, const View& dy, const View& dfinal,
           const View& checkpoints, const SsdTensors& grads)
      : W(in, heads),
        all_dy_(dy),
        dfinal_(dfinal),
        checkpoints_(checkpoints),
        grads_(grads),
        dy_(longest, p),
        ddrive_(longest, p),
        dmixing_(longest, longest),
        doverlaps_(longest, longest),
        dB_(longest, n),
        dC_(longest, n),
        before_(p, n),
        after_(p, n) {}

  void run(const Task& next) {
    task = next;
    W::load_states(dfinal_);
    bool has_after = static_cast<bool>(dfinal_);
    const int64_t chunks = ceil_div(task.time.end - task.time.begin, kSteps);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk, has_after = true) {
      W::select_chunk(task.time.begin + chunk * kSteps);
      for (Matrix<T>* sum : {&doverlaps_, &dB_, &dC_}) std::fill((*sum)[0], (*sum)[steps], T{0});
      for (int64_t head = task.heads.begin; head < task.heads.end; ++head)
        differentiate_head(head, chunk > 0, has_after);
      for_each_band(steps, [&](Range band) {
        multiply<T>(plain(doverlaps_), W::B, band, {0, band.end}, n, add_to<T>(dC_));
        multiply<T>(transposed(doverlaps_), W::C, band, {band.begin, steps}, n, add_to<T>(dB_));
      });
      copy<T>(dB_, steps, n, rows_of(grads_.B, task.block));
      copy<T>(dC_, steps, n, rows_of(grads_.C, task.block));
    }
    W::store_states(grads_.initial, has_after);
  }

 private:
  // `has_after`: whether the state after the chunk has a gradient.
  void differentiate_head(int64_t head, bool is_later, bool has_after) {
    W::select_head(head);
    copy<T>(rows_of(all_dy_, head), steps, p, dy_);
    within_chunk();
    if (has_after) into_next_state(W::state(head));
    if (is_later || in.initial) {
      is_later ? transpose<T>(W::checkpoint(checkpoints_, W::start, head), n, p, before_)
               : copy<T>(W::boundary(in.initial, head), p, n, before_);
      from_last_state(W::state(head), has_after);
    }

    const Rows<T> x = rows_of(in.x, head), size = rows_of(in.size, head),
                  dx = rows_of(grads_.x, head);
    const T* const skip = in.D ? in.D.template at<T>(head) : nullptr;
    for (int64_t t = 0; t < steps; ++t) {
      *rows_of(grads_.log_decay, head)[t] = paths_[t];
      *rows_of(grads_.size, head)[t] = dot(x[t], ddrive_[t], p);
      if (skip) *rows_of(grads_.D, head)[t] = dot(x[t], dy_[t], p);
      for_each_vector<T>(p, [&, scale = *size[t]](int64_t column, int64_t lanes) HOPGT_INLINED {
        V sum = scale * load(ddrive_[t] + column);
        if (skip) sum += *skip * load(dy_[t] + column);
        store(dx[t] + column, sum, lanes);
      });
    }
  }

  // Sets ddrive_ and paths_, and adds to doverlaps_.
  void within_chunk() {
    transpose<T>(drive, steps, p, W::flipped);
    for_each_band(steps, [&](Range band) {
      multiply<T>(plain(dy_), W::flipped, band, {0, p}, band.end, store_in<T>(dmixing_));
      multiply<T>(transposed(W::mixing), dy_, band, {band.begin, steps}, p, store_in<T>(ddrive_));
    });
    V by_source[kSteps / kLanes] = {};  // The paths that end at this step or later.
    for (int64_t t = steps - 1; t >= 0; --t) {
      const V time = simd::splat<V>(static_cast<T>(t));
      V passing = {};
      for (int64_t column = 0; column <= t; column += kLanes) {
        const V source = simd::iota<V>() + static_cast<T>(column);
        const V gradient = source <= time ? load(dmixing_[t] + column) : V{};
        simd::add_to(doverlaps_[t] + column, gradient * load(W::decays[t] + column));
        by_source[column / kLanes] += gradient * load(W::mixing[t] + column);
        passing += source < time ? by_source[column / kLanes] : V{};
      }
      paths_[t] = simd::reduce_sum(passing);
    }
  }

  // Paths from a step into the state after the chunk. It leaves `dstate` transposed in after_.
  void into_next_state(Rows<T> dstate) {
    const T* const decay = W::to_end();
    transpose<T>(dstate, n, p, after_);
    std::fill_n(lanes_, steps, V{});
    const auto to_drive = [decay, lanes = lanes_, x = Rows<T>(drive), dx = Rows<T>(ddrive_)](
                              int64_t t, int64_t column, V sum) {
      simd::add_to(dx[t] + column, decay[t] * sum);
      lanes[t] += sum * load(x[t] + column);
    };
    multiply<T>(plain(W::B), dstate, {0, steps}, {0, n}, p, to_drive);
    const auto to_b = [decay, dB = Rows<T>(dB_)](int64_t t, int64_t column, V sum) {
      simd::add_to(dB[t] + column, decay[t] * sum);
    };
    multiply<T>(plain(drive), after_, {0, steps}, {0, p}, n, to_b);
    T earlier = 0;
    for (int64_t t = 1; t < steps; ++t)
      paths_[t] += earlier += decay[t - 1] * simd::reduce_sum(lanes_[t - 1]);
  }

  // Paths from the state before the chunk, which is in before_. It makes `dstate` that state's.
  void from_last_state(Rows<T> dstate, bool has_after) {
    copy<T>(dy_, steps, p, scaled, [&](int64_t t) { return W::from_start[t]; });
    std::fill_n(lanes_, steps, V{});
    const auto to_c = [lanes = lanes_, C = Rows<T>(W::C), dC = Rows<T>(dC_)](
                          int64_t t, int64_t column, V sum) {
      simd::add_to(dC[t] + column, sum);
      lanes[t] += sum * load(C[t] + column);
    };
    multiply<T>(plain(scaled), before_, {0, steps}, {0, p}, n, to_c);
    V across = {};
    for (int64_t row = 0; has_after && row < p; ++row) {
      V sum = {};
      for (int64_t column = 0; column < n; column += kLanes)
        sum += load(before_[row] + column) * load(after_[row] + column);
      across += sum;
    }
    T later = W::total_high * simd::reduce_sum(across);
    for (int64_t t = steps - 1; t >= 0; --t) paths_[t] += later += simd::reduce_sum(lanes_[t]);
    W::advance(dstate, has_after, W::C);
  }

  const View &all_dy_, &dfinal_, &checkpoints_;
  const SsdTensors& grads_;
  Matrix<T> dy_, ddrive_, dmixing_, doverlaps_, dB_, dC_;
  Matrix<T> before_, after_;  // [p, n]
  V lanes_[kSteps];           // Of a dot product for each step.
  T paths_[kSteps];
};

}  // namespace
}  // namespace ssd

void ssd_scan_backward(SsdTensors inputs, View cu_seqlens, int64_t blocks, View dy, View dfinal,
                       View checkpoints, SsdTensors grads, int threads) {
  with_real_type(dy, [&]<class T>(T) { prefer_huge_pages<T>(grads.x); });
  ssd::run_tasks<ssd::Backward>(inputs, cu_seqlens, blocks, threads, dy, dfinal, checkpoints,
                                grads);
}

}  // namespace hopgt
