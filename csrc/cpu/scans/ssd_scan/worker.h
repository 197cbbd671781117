// What forward and backward of Mamba-2's scan share: tasks, and a chunk's inputs and decays.
#pragma once

#include <cmath>
#include <memory>

#include "cpu/parallel.h"
#include "cpu/scans/ssd_scan/matrices.h"
#include "cpu/scans/ssd_scan/ssd_scan.h"

namespace hopgt::ssd {

constexpr int64_t kSteps = 64;  // hopgt/ops/scans/ssd_scan.py sizes the checkpoints by it.

// One sequence, and some heads of one group.
struct Task {
  int64_t sequence, row, group, block;
  Range time, heads;
};

// Step t sees step s only if s <= t. So a band of rows skips the terms and columns past its own.
HOPGT_INLINE void for_each_band(int64_t steps, auto body) {
  constexpr int64_t kBand = 16;
  for (int64_t first = 0; first < steps; first += kBand)
    body(Range{first, std::min(first + kBand, steps)});
}

template <class T>
class Worker {
 protected:
  using V = simd::Vec<T>;

  Worker(const SsdTensors& in, int64_t most_heads)
      : in(in),
        p(in.x.shape[3]),
        n(in.B.shape[3]),
        longest(std::min(kSteps, in.x.shape[1])),
        B(longest, n),
        C(longest, n),
        overlaps(longest, longest),
        decays(longest, longest),
        mixing(longest, longest),
        drive(longest, p),
        scaled(longest, p),
        flipped(std::max(n, p), longest),
        states_(most_heads * padded<T>(n), p) {}

  // The chunk's rows of a [b, L, ...] tensor, at one head or group.
  Rows<T> rows_of(const View& tensor, int64_t index) const {
    return {tensor.at<T>(task.row, start, index), tensor.stride[1]};
  }

  // Of a [sequences, heads, p, n].
  Rows<T> boundary(const View& tensor, int64_t head) const {
    return {tensor.at<T>(task.sequence, head), tensor.stride[2]};
  }

  // The state before the step `time`, as [n, p].
  Rows<T> checkpoint(const View& tensor, int64_t time, int64_t head) const {
    return {tensor.at<T>((task.row * in.x.shape[1] + time) / kSteps, head), p};
  }

  // [n, p]: what a head carries from chunk to chunk.
  Rows<T> state(int64_t head) const {
    return {states_[(head - task.heads.begin) * padded<T>(n)], states_.stride};
  }

  void load_states(const View& tensor) {
    for (int64_t head = task.heads.begin; tensor && head < task.heads.end; ++head) {
      // An earlier sequence may have left NaN in the padding.
      if (p < states_.stride) std::fill_n(state(head).first, n * states_.stride, T{0});
      transpose(boundary(tensor, head), p, n, state(head));
    }
  }

  // Without `exist`, the states are zero.
  void store_states(const View& tensor, bool exist) {
    for (int64_t head = task.heads.begin; tensor && head < task.heads.end; ++head) {
      if (!exist) std::fill_n(state(head).first, n * states_.stride, T{0});
      transpose(state(head), n, p, boundary(tensor, head));
    }
  }

  // Fills B, C and overlaps = C Bᵀ.
  void select_chunk(int64_t time) {
    check_interrupt();
    start = time, steps = std::min(kSteps, task.time.end - time);
    copy<T>(rows_of(in.B, task.group), steps, n, B);
    copy<T>(rows_of(in.C, task.group), steps, n, C);
    transpose<T>(B, steps, n, flipped);
    for_each_band(steps, [&](Range band) {
      multiply<T>(plain(C), flipped, band, {0, n}, band.end, store_in<T>(overlaps));
    });
  }

  // Fills drive = size x, decays[t][s] from step s to step t, and mixing = overlaps * decays.
  // Each decay is a product of steps' own, so none comes from a difference of large sums.
  void select_head(int64_t head) {
    const Rows<T> size = rows_of(in.size, head), log_decay = rows_of(in.log_decay, head);
    copy<T>(rows_of(in.x, head), steps, p, drive, [size](int64_t t) { return *size[t]; });
    double since_start = 1;
    T factors[kSteps];
    for (int64_t t = 0; t < steps; ++t) {
      const double factor = std::exp(static_cast<double>(*log_decay[t]));
      factors[t] = static_cast<T>(factor);
      from_start[t] = static_cast<T>(since_start *= factor);
    }
    total_high = static_cast<T>(since_start);
    total_low = std::isfinite(total_high) ? static_cast<T>(since_start - total_high) : 0;
    for (int64_t column = 0; column < steps; column += simd::kLanes<T>) {
      const V source = simd::iota<V>() + static_cast<T>(column);
      V decay = {};
      for (int64_t t = column & -16; t < steps; ++t) {
        const V time = simd::splat<V>(static_cast<T>(t));
        decay = source < time ? decay * factors[t] : source == time ? simd::splat<V>(1) : V{};
        store(decays[t] + column, decay);
        store(mixing[t] + column, source <= time ? decay * load(overlaps[t] + column) : V{});
      }
    }
  }

  const T* to_end() const { return decays[steps - 1]; }

  // state = the chunk's decay * state + leftᵀ scaled. Without `exists`, the state is zero.
  void advance(Rows<T> state, bool exists, const Matrix<T>& left) {
    if (!exists)
      return multiply<T>(transposed(left), scaled, {0, n}, {0, steps}, p, store_in(state));
    // In two parts, or the rounding of a slow decay would add up over many chunks.
    const auto finish = [state, high = total_high, low = total_low](int64_t row, int64_t column,
                                                                    V sum) {
      const V old = load(state[row] + column);
      store(state[row] + column, high * old + (low * old + sum));
    };
    multiply<T>(transposed(left), scaled, {0, n}, {0, steps}, p, finish);
  }

  const SsdTensors& in;
  const int64_t p, n, longest;
  Task task = {};
  int64_t start = 0, steps = 0;
  Matrix<T> B, C, overlaps, decays, mixing, drive;
  Matrix<T> scaled, flipped;  // Scratch.
  T from_start[kSteps] = {}, total_high = 0, total_low = 0;

 private:
  Matrix<T> states_;
};

// Calls run(task) of a Kernel<T>(inputs, most heads of a task, arguments...) for every task.
template <template <class> class Kernel>
void run_tasks(const SsdTensors& in, const View& cu_seqlens, int64_t blocks, int threads,
               const auto&... arguments) {
  constexpr int64_t kMinThreadWork = 1 << 18;  // Terms of the states' updates.
  const int64_t sequences = cu_seqlens ? cu_seqlens.shape[0] - 1 : in.x.shape[0];
  const int64_t groups = in.B.shape[2], heads = in.x.shape[2] / groups;
  const int64_t tasks = sequences * groups * blocks;
  threads = static_cast<int>(
      std::clamp<int64_t>(in.x.numel() * (in.B.shape[3] + 1) / kMinThreadWork, 1, threads));
  const int64_t batch = std::max<int64_t>(tasks / (16 * threads), 1);
  with_real_type(in.x, [&]<class T>(T) {
    std::vector<std::unique_ptr<Kernel<T>>> kernels(threads);
    parallel_for(ceil_div(tasks, batch), threads, [&](int64_t number, int thread) {
      [[maybe_unused]] const simd::FlushSubnormals flush;
      auto& kernel = kernels[thread];
      if (!kernel) kernel = std::make_unique<Kernel<T>>(in, ceil_div(heads, blocks), arguments...);
      for (int64_t i = number * batch; i < std::min((number + 1) * batch, tasks); ++i) {
        const int64_t sequence = i / (groups * blocks), group = i / blocks % groups;
        const int64_t block = i % blocks, first = group * heads;
        const int64_t* const bounds = cu_seqlens.at<int64_t>();
        kernel->run(
            {sequence,
             bounds ? 0 : sequence,
             group,
             group * blocks + block,
             bounds ? Range{bounds[sequence], bounds[sequence + 1]} : Range{0, in.x.shape[1]},
             {first + heads * block / blocks, first + heads * (block + 1) / blocks}});
      }
    });
  });
}

}  // namespace hopgt::ssd
