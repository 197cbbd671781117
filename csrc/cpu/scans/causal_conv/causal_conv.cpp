// Forward and backward of the causal convolution. A SIMD vector holds adjacent channels, and
// threads split the time steps.
#include "cpu/scans/causal_conv/causal_conv.h"

#include "cpu/scans/sequences/packed_sequences.h"
#include "cpu/scans/sequences/parameter_sum.h"

namespace hopgt {
namespace {

template <class V>
struct Convolution {
  Convolution(const View& x, const View& weight, const View& bias, const View& cu_seqlens,
              bool reverse, int threads)
      : x(x),
        weight(weight),
        bias(bias),
        packed(x, cu_seqlens, reverse),
        reach(weight.shape[1] - 1),
        stretch(2 * packed.period()) {
    for (int64_t i = 0; i * simd::kSize<V> < x.shape[1]; ++i) {
      blocks.push_back(channels_of(i, x.shape[1], simd::kSize<V>));
    }
    spans = std::min<int64_t>(threads, ceil_div(packed.steps(), stretch));
  }

  const View &x, &weight, &bias;
  const PackedSequences packed;
  const int64_t reach;
  const int64_t
      stretch;  // Steps taken at once. Those within reach on either side are loaded twice.
  int64_t spans;
  std::vector<Channels> blocks;
};

// Some steps and their surroundings. Arrays are indexed from the first step that is loaded.
template <class V>
struct Stretch {
  explicit Stretch(const Convolution<V>& conv)
      : conv(conv),
        taps(conv.reach + 1),
        x(conv.stretch + 2 * conv.reach),
        sum(x.size()),
        reach(x.size()) {}

  // Calls body(block) for each stretch of a span and each block, once `sum` is ready for the
  // stretch and for `ahead` more steps.
  template <class Body>
  void for_each_tile(int64_t span, int64_t ahead, Body body) {
    const int64_t steps = conv.packed.steps(), count = ceil_div(steps, conv.stretch);
    for (int64_t i = count * span / conv.spans; i < count * (span + 1) / conv.spans; ++i) {
      move_to({i * conv.stretch, std::min(steps, (i + 1) * conv.stretch)}, ahead);
      for (size_t block = 0; block < conv.blocks.size(); ++block) {
        convolve(conv.blocks[block]);
        body(block);
      }
    }
  }

  void move_to(Interval own, int64_t ahead) {
    origin = std::max<int64_t>(0, own.begin - conv.reach);
    begin = own.begin - origin, end = own.end - origin;
    loaded = std::min(conv.packed.steps(), own.end + ahead) - origin;
    chunks.clear();
    for_each_chunk(
        conv.packed, {origin, origin + loaded}, false, [&](const Chunk& chunk, const Chunk&) {
          chunks.push_back(chunk);
          for (const Run* run = chunk.runs; run < chunk.runs + chunk.run_count; ++run) {
            const int64_t first = chunk.start + run->begin - origin,
                          last = chunk.start + run->end - origin;
            for (int64_t t = first; t < last; ++t) {
              reach[t] =
                  t == 0 || (t == first && run->opens) ? 0 : std::min(conv.reach, reach[t - 1] + 1);
            }
          }
        });
  }

  void convolve(Channels channels) {
    V bias{};
    load_parameter(conv.bias, channels, &bias);
    load_parameter(conv.weight, channels, taps.data());
    for (const Chunk& chunk : chunks) chunk.load(conv.x, channels, &x[chunk.start - origin]);
    for (int64_t t = begin; t < loaded; ++t) {
      V total = bias;
      for (int64_t lag = 0; lag <= reach[t]; ++lag) total += tap(lag) * x[t - lag];
      sum[t] = total;
    }
  }

  V tap(int64_t lag) const { return taps[conv.reach - lag]; }

  void store(const View& tensor, Channels channels, const std::vector<V>& values) const {
    for (const Chunk& chunk : chunks) {
      const int64_t t = chunk.start - origin;
      if (begin <= t && t < end) chunk.store(tensor, channels, &values[t]);
    }
  }

  const Convolution<V>& conv;
  int64_t origin = 0, begin = 0, end = 0, loaded = 0;
  std::vector<Chunk> chunks;
  std::vector<V> taps, x, sum;
  std::vector<int64_t> reach;  // How many earlier steps of its own sequence a step sees.
};

}  // namespace

void causal_conv_forward(const View& x, const View& weight, const View& bias,
                         const View& cu_seqlens, bool reverse, const View& y, int threads) {
  with_vector_type(x, [&]<class V>(V) {
    const Convolution<V> conv(x, weight, bias, cu_seqlens, reverse, threads);
    parallel_for(conv.spans, threads, [&](int64_t span, int) {
      Stretch<V> at(conv);
      at.for_each_tile(span, 0, [&](int64_t block) {
        for (int64_t t = at.begin; t < at.end; ++t) at.sum[t] *= simd::sigmoid(at.sum[t]);
        at.store(y, conv.blocks[block], at.sum);
      });
    });
  });
}

void causal_conv_backward(const View& x, const View& weight, const View& bias,
                          const View& cu_seqlens, bool reverse, const View& grad_y,
                          const View& grad_x, const View& grad_weight, const View& grad_bias,
                          int threads) {
  with_vector_type(x, [&]<class V>(V) {
    const Convolution<V> conv(x, weight, bias, cu_seqlens, reverse, threads);
    ParameterSum<V> of_weight(grad_weight, conv.spans, conv.blocks);
    ParameterSum<V> of_bias(grad_bias, conv.spans, conv.blocks);
    parallel_for(conv.spans, threads, [&](int64_t span, int) {
      Stretch<V> at(conv);
      std::vector<V> d_sum(at.x.size()), d_x(at.x.size()), d_taps(at.taps.size());
      at.for_each_tile(span, conv.reach, [&](int64_t block) {
        for (const Chunk& chunk : at.chunks) {
          const int64_t t = chunk.start - at.origin;
          if (t >= at.begin) chunk.load(grad_y, conv.blocks[block], &d_sum[t]);
        }
        for (int64_t t = at.begin; t < at.loaded; ++t) {
          d_sum[t] *= simd::silu_slope(at.sum[t], simd::sigmoid(at.sum[t]));
        }
        V d_bias{};
        for (int64_t t = at.begin; t < at.end; ++t) d_bias += d_sum[t], d_x[t] = V{};
        for (int64_t lag = 0; lag <= conv.reach; ++lag) {
          const V tap = at.tap(lag);
          V d_tap{};
          for (int64_t t = at.begin; t < at.end; ++t) {
            if (lag <= at.reach[t]) d_tap += d_sum[t] * at.x[t - lag];
            if (t + lag < at.loaded && lag <= at.reach[t + lag]) d_x[t] += d_sum[t + lag] * tap;
          }
          d_taps[conv.reach - lag] = d_tap;
        }
        at.store(grad_x, conv.blocks[block], d_x);
        of_weight.take(span, block, d_taps.data());
        of_bias.take(span, block, &d_bias);
      });
    });
    of_weight.store();
    of_bias.store();
  });
}

}  // namespace hopgt
