// The selective scan's backward pass, from the last chunk to the first. It recomputes a chunk's
// states from its checkpoint, a few at a time so that they stay in L1, and then carries their
// gradient g back.
#include "cpu/scans/selective_scan/channel_sum.h"
#include "cpu/scans/selective_scan/worker.h"
#include "cpu/scans/sequences/parameter_sum.h"

namespace hopgt {
namespace {

template <class V>
struct Gradients {
  const View &y, &last_state, &checkpoints;
  const ScanTensors& inputs;
  ParameterSum<V> A, constant_B, constant_C, D, delta_bias;
  ChannelSum<V> B, C;
};

template <class V, class Item>
struct Backward : ScanWorker<V, Item> {
  using Base = ScanWorker<V, Item>;
  using Base::B, Base::C, Base::u, Base::delta, Base::drive, Base::y;
  using Base::inputs, Base::states, Base::slab, Base::blocks, Base::ends;
  using typename Base::Block;

  Backward(const ScanPlan& plan, const Slab& slab, Gradients<V>& grads)
      : Base(plan, slab),
        grads(grads),
        d_A(states),
        d_B(ceil_div<int64_t>(states, simd::kSize<V>) * simd::kSize<V> * kTermStride),
        d_C(d_B.size()) {}

  // Carries g back over steps of one sequence, and computes nothing else.
  void carry_back(Interval positions) {
    const auto tile = [&](const Chunk& chunk, Block& block) {
      load_tiles(chunk, block);
      if (chunk.runs->closes) this->load_state(grads.last_state, *chunk.runs, block, block.carry);
      for (int t = chunk.steps - 1; t >= 0; --t) {
        const Item* c = C.at(t, 0);
        V* g = block.carry;
        for (int64_t n = 0; n < states; ++n) {
          g[n] = (g[n] + d_y[t] * c[n]) * simd::exp2(delta[t] * block.rate[n]);
        }
      }
    };
    this->for_each_tile(positions, true, {}, {&grads.y}, tile, [](const Chunk&) {});
  }

  void differentiate(int64_t span) {
    const ScanTensors& out = grads.inputs;
    const bool splits_rows = inputs.u.shape[2] > this->plan.packed.period();
    const auto tile = [&](const Chunk& chunk, Block& block) {
      differentiate_tile(chunk, block, span);
    };
    const auto finish = [&](const Chunk& chunk) {
      grads.B.take(chunk, slab, d_B.data());
      grads.C.take(chunk, slab, d_C.data());
    };
    this->for_each_tile(this->plan.span(span), true, splits_rows ? grads.checkpoints : View{},
                        {&grads.y, &out.u, &out.delta, &out.z}, tile, finish);
  }

  void load_tiles(const Chunk& chunk, Block& block) {
    this->load_steps(chunk, block, delta_slope);
    chunk.load(grads.y, block.channels, d_y);
    if (!inputs.z) return;
    chunk.load(inputs.z, block.channels, d_z);
    for (int t = 0; t < chunk.steps; ++t) {
      const V z = d_z[t], sigmoid = simd::sigmoid(z);
      d_z[t] = d_y[t] * simd::silu_slope(z, sigmoid);  // It still lacks the factor y.
      d_y[t] *= z * sigmoid;
    }
  }

  __attribute__((noinline)) void differentiate_tile(const Chunk& chunk, Block& block,
                                                    int64_t span) {
    load_tiles(chunk, block);
    for (int t = 0; t < chunk.steps; ++t) d_drive[t] = d_delta[t] = V{};
    differentiate_runs(chunk, block);

    V d_D{}, d_bias{};
    for (int t = 0; t < chunk.steps; ++t) {
      d_delta[t] = (d_delta[t] * (1 / simd::kLog2E<V>)+d_drive[t] * u[t]) * delta_slope[t];
      d_bias += d_delta[t];
      d_D += d_y[t] * u[t];
      d_drive[t] = d_drive[t] * delta[t] + d_y[t] * block.D;  // Now the gradient of u.
    }
    chunk.store(grads.inputs.u, block.channels, d_drive);
    chunk.store(grads.inputs.delta, block.channels, d_delta);
    if (inputs.z) {
      for (int t = 0; t < chunk.steps; ++t) d_z[t] *= y[t];
      chunk.store(grads.inputs.z, block.channels, d_z);
    }
    const int64_t index = slab.begin + (&block - blocks.data());
    grads.A.take(span, index, d_A.data());
    grads.constant_B.take(span, index, d_B.data(), kTermStride);
    grads.constant_C.take(span, index, d_C.data(), kTermStride);
    grads.D.take(span, index, &d_D);
    grads.delta_bias.take(span, index, &d_bias);
  }

  void differentiate_runs(const Chunk& chunk, const Block& block) {
    const View &checkpoints = grads.checkpoints, &initial = grads.inputs.initial_state;
    for (int i = 0; i < chunk.run_count; ++i) {
      const Run& run = chunk.runs[i];
      V *h = this->room(i), *g = this->room(i, 1);
      if (!run.opens)
        load_tile(checkpoints, this->checkpoint_window(checkpoints, chunk, block.channels), h);
      starts[i] = run.opens ? this->first_state(run, block, h) : h;
      ends[i].from = run.closes ? this->load_state(grads.last_state, run, block, g) : block.carry;
      ends[i].to = run.opens && initial ? g : run.opens ? nullptr : block.carry;
    }
    for_each_state_group<4>(states,
                            [&](int64_t first, auto count) { sweep<count>(chunk, block, first); });
    for (int i = 0; initial && i < chunk.run_count; ++i) {
      if (!chunk.runs[i].opens) continue;
      store_tile(initial, this->state_window(initial, chunk.runs[i], block), ends[i].to);
    }
  }

  template <int Count>
  __attribute__((noinline)) void sweep(const Chunk& chunk, const Block& block, int64_t first) {
    const V* rate = block.rate + first;
    const Item *b = B.at(0, first), *c = C.at(0, first);
    const int64_t b_stride = B.stride(), c_stride = C.stride();
    // All steps add to the same term of a constant.
    const int b_varies = !B.constant(), c_varies = !C.constant();
    V *d_b = &d_B[first * kTermStride], *d_c = &d_C[first * kTermStride];
    V decay[kChunk][Count], decayed[kChunk][Count], h[Count] = {}, g[Count], d_a[Count];
    unsigned turn = this->turn;

    const auto advance = [&](int t, bool from_zero) __attribute__((always_inline)) {
      this->prefetcher.fetch(turn);
      const V size = delta[t], x = drive[t], d_out = d_y[t];
      V sum = y[t];
      HOPGT_UNROLL
      for (int n = 0; n < Count; ++n) {
        if (from_zero) {
          h[n] = x * b[n];
        } else {
          decay[t][n] = simd::exp2(size * rate[n]);
          decayed[t][n] = decay[t][n] * h[n];
          h[n] = x * b[n] + decayed[t][n];
        }
        sum += h[n] * c[n];
        d_c[n * kTermStride + t * c_varies] += h[n] * d_out;
      }
      y[t] = sum, b += b_stride, c += c_stride;
    };
    const auto go_back = [&](int t, bool from_zero) __attribute__((always_inline)) {
      this->prefetcher.fetch(turn);
      b -= b_stride, c -= c_stride;
      const V size = delta[t], x = drive[t], d_out = d_y[t];
      V d_x = d_drive[t], d_size = d_delta[t];
      HOPGT_UNROLL
      for (int n = 0; n < Count; ++n) {
        g[n] += d_out * c[n];
        d_b[n * kTermStride + t * b_varies] += g[n] * x;
        d_x += g[n] * b[n];
        if (from_zero) {
          d_a[n] += g[n] * (size * 0);  // Zero, or the reference's NaN.
          continue;
        }
        const V d_exponent = g[n] * decayed[t][n];
        d_a[n] += d_exponent * size;
        d_size += d_exponent * rate[n];
        g[n] *= decay[t][n];
      }
      d_drive[t] = d_x, d_delta[t] = d_size;
    };

    int t = 0;
    for (int i = 0; i < chunk.run_count; ++i) {
      starts[i] ? read_states(starts[i], first, h) : advance(t++, true);
      for (const int end = chunk.runs[i].end; t < end; ++t) advance(t, false);
    }
    read_states(d_A.data(), first, d_a);
    for (int i = chunk.run_count - 1; i >= 0; --i) {
      read_states(ends[i].from, first, g);
      for (const int begin = chunk.runs[i].begin + !starts[i]; t > begin;) go_back(--t, false);
      if (!starts[i]) go_back(--t, true);
      write_states(ends[i].to, first, g);
    }
    write_states(d_A.data(), first, d_a);
    this->turn = turn;
  }

  V delta_slope[kChunk], d_y[kChunk], d_z[kChunk], d_drive[kChunk], d_delta[kChunk];
  Gradients<V>& grads;
  const V* starts[kChunk];  // The states before each run.
  std::vector<V> d_A, d_B, d_C;
};

}  // namespace

void selective_scan_backward(const ScanTensors& given, const View& cu_seqlens, bool softplus,
                             bool reverse, const View& grad_y, const View& grad_last_state,
                             const View& checkpoints, const ScanTensors& wanted, int threads) {
  const ScanTensors inputs = with_groups(given), out = with_groups(wanted);
  with_scan_types(inputs, [&]<class V, class Item>(V, Item) {
    const ScanPlan plan(inputs, cu_seqlens, softplus, reverse, simd::kSize<V>, threads);
    const auto sum = [&](const View& grad) {
      return ParameterSum<V>(grad, plan.spans(), plan.blocks);
    };
    Gradients<V> grads{
        grad_y,     grad_last_state, checkpoints,         out,           sum(out.A),   sum(out.B),
        sum(out.C), sum(out.D),      sum(out.delta_bias), {plan, out.B}, {plan, out.C}};
    const auto left = [&](int64_t cut) { return plan.packed.sequence_at(plan.cuts[cut]).end; };
    Carries<V> carries(plan);
    plan.for_each_task([&](int64_t span, const Slab& slab) {
      if (!plan.splits_sequence(span)) return;
      Backward<V, Item> worker(plan, slab, grads);
      worker.carry_back({plan.cuts[span], std::min(plan.cuts[span + 1], left(span))});
      worker.hand_on(carries, span);
    });
    for (int64_t cut = plan.spans() - 2; cut > 0; --cut) {
      if (left(cut) > plan.cuts[cut + 1]) carries.chain(cut + 1, cut);
    }
    plan.for_each_task([&](int64_t span, const Slab& slab) {
      Backward<V, Item> worker(plan, slab, grads);
      worker.receive(carries, span + 1);
      worker.differentiate(span);
    });
    for (auto* total :
         {&grads.A, &grads.constant_B, &grads.constant_C, &grads.D, &grads.delta_bias})
      total->store();
    grads.B.store();
    grads.C.store();
  });
}

}  // namespace hopgt
