#include "cpu/selective_scan/worker.h"

namespace hopgt {
namespace {

struct Outputs {
  View y, last_state, checkpoints;
};

template <class V, class Item>
struct Forward : ScanWorker<V, Item> {
  using Base = ScanWorker<V, Item>;
  using Base::B, Base::C, Base::delta, Base::drive, Base::y, Base::inputs, Base::states;
  using Base::Base;
  using typename Base::Block;

  void scan(Interval positions, const Outputs& out) {
    const auto tile = [&](const Chunk& chunk, Block& block) { scan_tile(chunk, block, out); };
    this->for_each_tile(positions, false, {&out.y}, tile, [](const Chunk&) {});
  }

  __attribute__((noinline)) void scan_tile(const Chunk& chunk, Block& block, const Outputs& out) {
    this->load_steps(chunk, block);
    for (const Run* run = chunk.runs; run < chunk.runs + chunk.run_count; ++run) {
      const bool fresh = this->starts_fresh(*run, block);
      if (run->opens && !fresh) this->load_state(inputs.initial_state, *run, block, block.carry);
      if (out.checkpoints && (chunk.start + run->begin) % kChunk == 0) {
        if (fresh) std::fill_n(block.carry, states, V{});  // Never read, but outputs must repeat.
        store_tile(out.checkpoints, this->checkpoint_window(out.checkpoints, chunk, block),
                   block.carry);
      }
      for_each_state_group<4>(
          states, [&](int64_t first, auto count) { advance<count>(*run, fresh, block, first); });
      if (out.last_state && run->closes) {
        store_tile(out.last_state, this->state_window(out.last_state, *run, block), block.carry);
      }
    }
    if (!out.y) return;
    if (inputs.z) {
      V z[kChunk];
      chunk.load(inputs.z, block.channels, z);
      for (int t = 0; t < chunk.steps; ++t) y[t] *= z[t] * simd::sigmoid(z[t]);
    }
    chunk.store(out.y, block.channels, y);
  }

  template <int Count>
  HOPGT_INLINE void advance(Run run, bool fresh, const Block& block, int64_t first) {
    const V* rate = block.rate + first;
    const Item *b = B.at(run.begin, first), *c = C.at(run.begin, first);
    const int64_t b_stride = B.stride(), c_stride = C.stride();
    unsigned turn = this->turn;
    int t = run.begin;
    V h[Count];
    if (fresh) {
      this->prefetcher.fetch(turn);
      V sum = y[t];
      HOPGT_UNROLL
      for (int n = 0; n < Count; ++n) h[n] = drive[t] * b[n], sum += h[n] * c[n];
      y[t++] = sum, b += b_stride, c += c_stride;
    } else {
      HOPGT_UNROLL
      for (int n = 0; n < Count; ++n) h[n] = block.carry[first + n];
    }
    for (; t < run.end; ++t, b += b_stride, c += c_stride) {
      this->prefetcher.fetch(turn);
      V sum = y[t];
      HOPGT_UNROLL
      for (int n = 0; n < Count; ++n) {
        h[n] = simd::exp2(delta[t] * rate[n]) * h[n] + drive[t] * b[n];
        sum += h[n] * c[n];
      }
      y[t] = sum;
    }
    HOPGT_UNROLL
    for (int n = 0; n < Count; ++n) block.carry[first + n] = h[n];
    this->turn = turn;
  }
};

}  // namespace

void selective_scan_forward(const ScanTensors& inputs, const View& cu_seqlens, bool softplus,
                            bool reverse, const View& y, const View& last_state,
                            const View& checkpoints, int threads) {
  for (const View* output : {&y, &last_state, &checkpoints}) prefer_huge_pages(*output);
  with_scan_types(inputs, [&]<class V, class Item>(V, Item) {
    const ScanPlan plan(inputs, cu_seqlens, softplus, reverse, simd::kSize<V>, threads);
    const auto entered = [&](int64_t cut) {
      return plan.timeline.sequence_at(plan.cuts[cut]).begin;
    };
    Carries<V> carries(plan);
    plan.for_each_task([&](int64_t span, const Slab& slab) {
      if (!plan.splits_sequence(span + 1)) return;
      Forward<V, Item> worker(plan, slab);
      worker.scan({std::max(plan.cuts[span], entered(span + 1)), plan.cuts[span + 1]}, {});
      worker.hand_on(carries, span + 1);
    });
    for (int64_t cut = 2; cut < plan.spans(); ++cut) {
      if (entered(cut) < plan.cuts[cut - 1]) carries.chain(cut - 1, cut);
    }
    plan.for_each_task([&](int64_t span, const Slab& slab) {
      Forward<V, Item> worker(plan, slab);
      worker.receive(carries, span);
      worker.scan(plan.span(span), {y, last_state, checkpoints});
    });
  });
}

}  // namespace hopgt
