// The forward pass of Mamba-2's scan: each chunk's output, and then the state after the chunk.
#include "cpu/pages.h"
#include "cpu/scans/ssd_scan/worker.h"

namespace hopgt {
namespace ssd {
namespace {

template <class T>
class Forward : Worker<T> {
  using W = Worker<T>;
  using typename W::V;
  using W::in, W::p, W::n, W::task, W::steps, W::rows_of, W::scaled;

 public:
  Forward(const SsdTensors& in, int64_t heads, const View& y, const View& final,
          const View& checkpoints)
      : W(in, heads), y_(y), final_(final), checkpoints_(checkpoints) {}

  void run(const Task& next) {
    task = next;
    W::load_states(in.initial);
    bool has_state = static_cast<bool>(in.initial);
    for (int64_t time = task.time.begin; time < task.time.end; time += kSteps, has_state = true) {
      W::select_chunk(time);
      const bool is_last = time + steps == task.time.end;
      for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
        W::select_head(head);
        write_output(head, has_state);
        if (is_last && !final_) continue;
        copy<T>(W::drive, steps, p, scaled, [w = W::to_end()](int64_t t) { return w[t]; });
        W::advance(W::state(head), has_state, W::B);
        if (checkpoints_ && !is_last)
          copy(W::state(head), n, p, W::checkpoint(checkpoints_, time + kSteps, head));
      }
    }
    W::store_states(final_, has_state);
  }

 private:
  // y = mixing drive + from_start * (C state) + D x
  void write_output(int64_t head, bool has_state) {
    const Rows<T> own = scaled, x = rows_of(in.x, head), y = rows_of(y_, head);
    for_each_band(steps, [&](Range band) {
      multiply<T>(plain(W::mixing), W::drive, band, {0, band.end}, p, store_in(own));
    });
    const T* const skip = in.D ? in.D.template at<T>(head) : nullptr;
    const auto finish = [=, width = p, decay = W::from_start](int64_t t, int64_t column, V sum) {
      const int64_t lanes = std::min<int64_t>(simd::kLanes<T>, width - column);
      sum = load(own[t] + column) + decay[t] * sum;
      if (skip) sum += *skip * load(x[t] + column, lanes);
      store(y[t] + column, sum, lanes);
    };
    multiply<T>(plain(W::C), W::state(head), {0, steps}, {0, has_state ? n : 0}, p, finish);
  }

  const View &y_, &final_, &checkpoints_;
};

}  // namespace
}  // namespace ssd

void ssd_scan_forward(SsdTensors inputs, View cu_seqlens, int64_t blocks, View y, View final,
                      View checkpoints, int threads) {
  with_real_type(y, [&]<class T>(T) {
    for (const View& output : {y, checkpoints}) prefer_huge_pages<T>(output);
  });
  ssd::run_tasks<ssd::Forward>(inputs, cu_seqlens, blocks, threads, y, final, checkpoints);
}

}  // namespace hopgt
