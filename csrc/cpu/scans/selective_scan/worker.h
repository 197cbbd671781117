// What the selective scan's forward and backward share. A SIMD vector holds a block of channels,
// and a tile holds one such vector for each step of a chunk.
#pragma once

#include <memory>

#include "cpu/scans/selective_scan/plan.h"
#include "cpu/scans/sequences/prefetch.h"

namespace hopgt {

// B or C over a chunk. `Item` is a scalar where both vary with time, and else a vector.
template <class V, class Item>
class Coefficients {
 public:
  static constexpr int kLanes = simd::kSize<V>;
  static constexpr bool kScalar = !std::is_same_v<V, Item>;

  Coefficients(const View& tensor, int64_t states)
      : tensor_(tensor),
        states_(states),
        vectors_(ceil_div<int64_t>(states, kLanes)),
        rows_(kChunk * vectors_),
        spread_(kScalar ? 0 : kChunk * vectors_ * kLanes) {}

  bool constant() const { return !kScalar && tensor_.rank == 2; }
  int64_t stride() const { return constant() ? 0 : vectors_ * kLanes; }

  const Item* at(int step, int64_t state) const {
    return reinterpret_cast<const Item*>((kScalar ? rows_ : spread_).data()) + step * stride() +
           state;
  }

  void load_chunk(const Chunk& chunk, int64_t group) {
    if (constant()) return;
    for (int64_t i = 0; i < vectors_; ++i) {
      chunk.load(tensor_, channels_of(i, states_, kLanes), &rows_[i], vectors_,
                 group * tensor_.stride[1]);
    }
    if constexpr (!kScalar) {
      for (int64_t i = 0; i < chunk.steps * stride(); ++i) {
        spread_[i] = simd::splat<V>(rows_[i / kLanes][i % kLanes]);
      }
    }
  }

  void prefetch(Prefetcher& prefetcher, const Chunk& chunk, int64_t group) const {
    if (!constant())
      prefetcher.add(tensor_, chunk, channels_of(0, states_, Prefetcher::kLines),
                     group * tensor_.stride[1]);
  }

  void load_block(Channels channels) {
    if (constant()) load_parameter(tensor_, channels, spread_.data());
  }

 private:
  const View& tensor_;
  int64_t states_, vectors_;
  std::vector<V> rows_, spread_;
};

// Calls body(first state, count as a constant), for as many states at once as registers hold.
template <int Most, class Body>
HOPGT_INLINE void for_each_state_group(int64_t states, Body body) {
  int64_t state = 0;
  for (; state + Most <= states; state += Most) body(state, std::integral_constant<int, Most>{});
  for (; state < states; ++state) body(state, std::integral_constant<int, 1>{});
}

// Where a run finds the states that it carries along, and where it leaves them. Either may be null.
template <class V>
struct Ends {
  const V* from;
  V* to;
};

template <int Count, class V>
HOPGT_INLINE void read_states(const V* from, int64_t first, V (&states)[Count]) {
  HOPGT_UNROLL
  for (int n = 0; n < Count; ++n) states[n] = from ? from[first + n] : V{};
}

template <int Count, class V>
HOPGT_INLINE void write_states(V* to, int64_t first, const V (&states)[Count]) {
  if (!to) return;
  HOPGT_UNROLL
  for (int n = 0; n < Count; ++n) to[first + n] = states[n];
}

template <class V, class Item>
struct ScanWorker {
  struct Block {
    Channels channels;
    V D{}, bias{};
    V elapsed{};           // The sum of the step sizes so far.
    V* rate;               // A / log(2), since exp2 is cheaper than exp.
    bool has_nan = false;  // In A.
    V* carry;              // The state, or in backward its gradient.
  };

  ScanWorker(const ScanPlan& plan, const Slab& slab)
      : plan(plan),
        inputs(plan.inputs),
        slab(slab),
        states(plan.states),
        B(inputs.B, states),
        C(inputs.C, states),
        blocks(slab.end - slab.begin),
        storage(2 * blocks.size() * states),
        rooms(new V[2 * kChunk * states]) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      Block& block = blocks[i];
      block.channels = plan.blocks[slab.begin + i];
      block.rate = storage.data() + 2 * i * states;
      block.carry = block.rate + states;
      load_parameter(inputs.A, block.channels, block.rate);
      load_parameter(inputs.D, block.channels, &block.D);
      load_parameter(inputs.delta_bias, block.channels, &block.bias);
      for (int64_t n = 0; n < states; ++n) {
        block.rate[n] *= simd::kLog2E<V>;
        block.has_nan |= simd::any(block.rate[n] != block.rate[n]);
      }
    }
  }

  void receive(Carries<V>& carries, int64_t cut) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      std::copy_n(carries.value(cut, slab.begin + i), states, blocks[i].carry);
    }
  }

  void hand_on(Carries<V>& carries, int64_t cut) const {
    for (size_t i = 0; i < blocks.size(); ++i) {
      std::copy_n(blocks[i].carry, states, carries.value(cut, slab.begin + i));
      for (int64_t n = 0; n < states; ++n) {
        carries.log_decay(cut, slab.begin + i)[n] = blocks[i].elapsed * blocks[i].rate[n];
      }
    }
  }

  // Calls body(chunk, block) for every tile and then finish(chunk). The body should call
  // `prefetcher.fetch` as it goes. That loads the next tile of the inputs, of the checkpoints and
  // of `others`, each a [b, d, L] or None.
  template <class Body, class Finish>
  void for_each_tile(Interval positions, bool last_first, const View& checkpoints,
                     std::initializer_list<const View*> others, Body body, Finish finish) {
    for_each_chunk(plan.packed, positions, last_first, [&](const Chunk& chunk, const Chunk& after) {
      B.load_chunk(chunk, slab.group);
      C.load_chunk(chunk, slab.group);
      for (Block& block : blocks) {
        const bool last = &block == &blocks.back();
        const Chunk& next = last ? after : chunk;
        const Channels channels = (last ? blocks[0] : (&block)[1]).channels;
        prefetcher.clear();
        const auto add = [&](const View& tensor) {
          if (!prefetcher.add_slice(tensor, after, block.channels))
            prefetcher.add(tensor, next, channels);
        };
        for (const View* tensor : {&inputs.u, &inputs.delta, &inputs.z}) add(*tensor);
        for (const View* tensor : others) add(*tensor);
        prefetcher.add(checkpoints, checkpoint_window(checkpoints, next, channels));
        if (last)
          B.prefetch(prefetcher, next, slab.group), C.prefetch(prefetcher, next, slab.group);
        turn = 0;
        body(chunk, block);
        prefetcher.fetch_rest(turn);
      }
      finish(chunk);
    });
  }

  // Fills the tiles below, and the slope of the softplus if there is room for it.
  HOPGT_INLINE void load_steps(const Chunk& chunk, Block& block, V* slopes = nullptr) {
    B.load_block(block.channels);
    C.load_block(block.channels);
    chunk.load(inputs.u, block.channels, u);
    chunk.load(inputs.delta, block.channels, delta);
    for (int t = 0; plan.softplus && t < chunk.steps; ++t)
      drive[t] = simd::exp_of_minus_abs(delta[t] + block.bias);
    V elapsed{};
    for (int t = 0; t < chunk.steps; ++t) {
      V size = delta[t] + block.bias, slope = simd::splat<V>(1);
      if (plan.softplus) size = simd::softplus(size, drive[t], slope);
      if (slopes) slopes[t] = slope;
      elapsed += size;
      delta[t] = size;
      drive[t] = size * u[t];
      y[t] = inputs.D ? block.D * u[t] : V{};
    }
    block.elapsed += elapsed;
  }

  V* room(int run, int which = 0) { return rooms.get() + (which * kChunk + run) * states; }

  // A sequence's entry in a [sequences, d, n].
  Window state_window(const View& tensor, const Run& run, const Block& block) const {
    return {run.sequence * tensor.stride[0] + block.channels.first * tensor.stride[1],
            tensor.stride[2], tensor.stride[1], states, block.channels.lanes};
  }

  // Loads a sequence's state into `room` and returns that, or null for None, which stands for
  // zeros.
  V* load_state(const View& tensor, const Run& run, const Block& block, V* room) const {
    if (!tensor) return nullptr;
    load_tile(tensor, state_window(tensor, run, block), room);
    return room;
  }

  // A null state is zero, so its first step can skip the decay, which is much of a short sequence's
  // work. But if A has a NaN, the decay must be computed to pass it on to the output.
  const V* first_state(const Run& run, const Block& block, V* room) const {
    if (inputs.initial_state || !block.has_nan)
      return load_state(inputs.initial_state, run, block, room);
    std::fill_n(room, states, V{});
    return room;
  }

  Window checkpoint_window(const View& tensor, const Chunk& chunk, Channels channels) const {
    return {ceil_div<int64_t>(chunk.start, kChunk) * tensor.stride[0] + channels.first,
            tensor.stride[1], 1, states, channels.lanes};
  }

  V u[kChunk], delta[kChunk], drive[kChunk], y[kChunk];  // The drive is delta * u.
  const ScanPlan& plan;
  const ScanTensors& inputs;
  const Slab& slab;
  const int64_t states;
  Coefficients<V, Item> B, C;
  std::vector<Block> blocks;
  std::vector<V> storage;
  std::unique_ptr<V[]> rooms;  // Two sets of states for each run of a chunk.
  Ends<V> ends[kChunk];
  Prefetcher prefetcher;
  unsigned turn = 0;
};

// Calls `body` with a vector and with an item of B and C.
template <class Body>
void with_scan_types(const ScanTensors& inputs, Body body) {
  if (inputs.u.dtype == DType::kFloat64) return body(simd::Vec<double>{}, simd::Vec<double>{});
  if (inputs.B.rank == 4 && inputs.C.rank == 4) return body(simd::Vec<float>{}, float{});
  body(simd::Vec<float>{}, simd::Vec<float>{});
}

}  // namespace hopgt
