// The selective scan's forward pass. In training it saves the state before each chunk, as a
// checkpoint for backward.
#include "cpu/scans/selective_scan/worker.h"

namespace hopgt {
namespace {

struct Outputs {
  View y, last_state, checkpoints;
};

template <class V, class Item>
struct Forward : ScanWorker<V, Item> {
  using Base = ScanWorker<V, Item>;
  using Base::B, Base::C, Base::delta, Base::drive, Base::y, Base::inputs, Base::states, Base::ends;
  using Base::Base;
  using typename Base::Block;

  void scan(Interval positions, const Outputs& out) {
    const auto tile = [&](const Chunk& chunk, Block& block) { scan_tile(chunk, block, out); };
    this->for_each_tile(positions, false, out.checkpoints, {&out.y}, tile, [](const Chunk&) {});
  }

  __attribute__((noinline)) void scan_tile(const Chunk& chunk, Block& block, const Outputs& out) {
    this->load_steps(chunk, block);
    for (int i = 0; i < chunk.run_count; ++i) {
      const Run& run = chunk.runs[i];
      ends[i].from = run.opens ? this->first_state(run, block, this->room(i)) : block.carry;
      ends[i].to = run.closes && out.last_state ? this->room(i)
                   : run.closes                 ? nullptr
                                                : block.carry;
    }
    // Backward ignores the checkpoint of a chunk that opens a sequence, but every one is written.
    if (out.checkpoints && (kChunk - chunk.start % kChunk) % kChunk < chunk.steps) {
      store_tile(out.checkpoints, this->checkpoint_window(out.checkpoints, chunk, block.channels),
                 block.carry);
    }
    for_each_state_group<4>(
        states, [&](int64_t first, auto count) { advance<count>(chunk, block, first); });
    for (int i = 0; out.last_state && i < chunk.run_count; ++i) {
      if (!chunk.runs[i].closes) continue;
      store_tile(out.last_state, this->state_window(out.last_state, chunk.runs[i], block),
                 ends[i].to);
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
  HOPGT_INLINE void advance(const Chunk& chunk, const Block& block, int64_t first) {
    const V* rate = block.rate + first;
    const Item *b = B.at(0, first), *c = C.at(0, first);
    const int64_t b_stride = B.stride(), c_stride = C.stride();
    unsigned turn = this->turn;
    V h[Count] = {};
    const auto step = [&](int t, bool from_zero) __attribute__((always_inline)) {
      this->prefetcher.fetch(turn);
      V sum = y[t];
      HOPGT_UNROLL
      for (int n = 0; n < Count; ++n) {
        h[n] =
            from_zero ? drive[t] * b[n] : simd::exp2(delta[t] * rate[n]) * h[n] + drive[t] * b[n];
        sum += h[n] * c[n];
      }
      y[t] = sum, b += b_stride, c += c_stride;
    };
    for (int i = 0, t = 0; i < chunk.run_count; ++i) {
      ends[i].from ? read_states(ends[i].from, first, h) : step(t++, true);
      for (const int end = chunk.runs[i].end; t < end; ++t) step(t, false);
      write_states(ends[i].to, first, h);
    }
    this->turn = turn;
  }
};

}  // namespace

void selective_scan_forward(const ScanTensors& given, const View& cu_seqlens, bool softplus,
                            bool reverse, const View& y, const View& last_state,
                            const View& checkpoints, int threads) {
  const ScanTensors inputs = with_groups(given);
  with_scan_types(inputs, [&]<class V, class Item>(V, Item) {
    const ScanPlan plan(inputs, cu_seqlens, softplus, reverse, simd::kSize<V>, threads);
    const auto entered = [&](int64_t cut) { return plan.packed.sequence_at(plan.cuts[cut]).begin; };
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
