// One token of generation: `prepare` convolves and projects, and `advance` updates the state.
#include "cpu/scans/decode_step/decode_step.h"

#include "cpu/parallel.h"
#include "cpu/scans/ssd_scan/matrices.h"
#include "cpu/simd/math.h"

namespace hopgt {
namespace {

using ssd::dot, ssd::for_each_vector, ssd::load, ssd::store;

template <class T>
void change_each(T* values, int64_t count, auto change) {
  for_each_vector<T>(count, [&](int64_t at, int64_t lanes) {
    store(values + at, change(load(values + at, lanes), at, lanes), lanes);
  });
}

// What one row's state needs: the convolution's result, then the step sizes, then B and C.
template <class T>
void prepare(const StepInputs& in, int64_t row, T lowest, T highest, const View& conv_state, T* u) {
  using V = simd::Vec<T>;
  const int64_t channels = in.x.shape[1], width = in.conv_weight.shape[1];
  const T *x = in.x.at<T>(row), *weight = in.conv_weight.at<T>(), *bias = in.conv_bias.at<T>();
  T* const window = conv_state.at<T>(row);
  std::copy_n(in.conv_state.at<T>(row) + 1, channels * width - 1, window);
  for (int64_t channel = 0; channel < channels; ++channel) {
    T sum = bias ? bias[channel] : 0;
    const int64_t last = (channel + 1) * width - 1;
    for (int64_t at = channel * width; at < last; ++at) sum += weight[at] * window[at];
    u[channel] = sum + weight[last] * (window[last] = x[channel]);
  }
  change_each(u, channels, [](V sum, int64_t, int64_t) { return sum * simd::sigmoid(sum); });

  const int64_t heads = in.A_log.shape[0];
  T *const size = u + channels, *const projected = size + heads;
  if (in.dt) std::copy_n(in.dt.at<T>(row), heads, size);
  for (int64_t i = 0; i < in.x_proj.shape[0]; ++i)
    projected[i] = dot(in.x_proj.at<T>(i), u, channels);
  for (int64_t i = 0; i < in.dt_proj.shape[0]; ++i)
    size[i] = dot(in.dt_proj.at<T>(i), projected, in.dt_proj.shape[1]);
  change_each(size, heads, [&](V dt, int64_t at, int64_t lanes) {
    if (in.dt_bias) dt += load(in.dt_bias.at<T>(at), lanes);
    V slope;
    dt = simd::softplus(dt, simd::exp_of_minus_abs(dt), slope);
    return dt < lowest ? simd::splat<V>(lowest) : dt > highest ? simd::splat<V>(highest) : dt;
  });
}

template <class T>
void advance(const StepInputs& in, int64_t row, ssd::Range range, const T* u, T* y, T* state) {
  using V = simd::Vec<T>;
  const auto exp = [](V x) { return simd::exp2(x * simd::kLog2E<V>); };
  const int64_t channels = in.x.shape[1], inner = in.state.shape[1], n = in.state.shape[2];
  const int64_t heads = in.A_log.shape[0], p = inner / heads;
  const int64_t groups = in.dt ? (channels - inner) / (2 * n) : 1;
  const T *size = u + channels, *all_b = in.dt ? u + inner : size + heads + in.dt_proj.shape[1];
  for (int64_t head = range.begin; head < range.end; ++head) {
    const T *B = all_b + head / (heads / groups) * n, *C = B + groups * n;
    const T* const A_log = in.A_log.at<T>(head);
    const bool is_shared = in.A_log.rank == 1;
    const V shared = is_shared ? exp(-size[head] * exp(simd::splat<V>(*A_log))) : V{};
    for (int64_t channel = head * p; channel < (head + 1) * p; ++channel) {
      const T *before = in.state.at<T>(row, channel), drive = size[head] * u[channel];
      V sum = {};
      for_each_vector<T>(n, [&](int64_t at, int64_t lanes) HOPGT_INLINED {
        const V decay = is_shared ? shared : exp(-size[head] * exp(load(A_log + at, lanes)));
        const V after = decay * load(before + at, lanes) + drive * load(B + at, lanes);
        store(state + channel * n + at, after, lanes);
        sum += after * load(C + at, lanes);
      });
      const T skip = *in.D.at<T>(in.D.shape[0] == inner ? channel : head);
      y[channel] = simd::reduce_sum(sum) + skip * u[channel];
    }
  }
  if (!in.z) return;
  const int64_t first = range.begin * p;
  change_each(y + first, range.end * p - first, [&](V out, int64_t at, int64_t lanes) {
    const V gate = load(in.z.at<T>(row, first + at), lanes);
    return out * gate * simd::sigmoid(gate);
  });
}

}  // namespace

void decode_step(StepInputs in, double lowest, double highest, View y, View conv_state, View state,
                 int threads) {
  constexpr int64_t kMinThreadWork = 1 << 14;  // Values of the state.
  const int64_t rows = in.x.shape[0], heads = in.A_log.shape[0];
  const int64_t prepared = in.x.shape[1] + heads + in.x_proj.shape[0];
  threads = static_cast<int>(std::clamp<int64_t>(state.numel() / kMinThreadWork, 1, threads));
  const int64_t parts = std::min(heads, ceil_div<int64_t>(threads, rows));
  with_real_type(y, [&]<class T>(T) {
    std::vector<T> u(rows * prepared);
    parallel_for(rows, threads, [&](int64_t row, int) {
      prepare<T>(in, row, static_cast<T>(lowest), static_cast<T>(highest), conv_state,
                 &u[row * prepared]);
    });
    parallel_for(rows * parts, threads, [&](int64_t task, int) {
      [[maybe_unused]] const simd::FlushSubnormals flush;
      const int64_t row = task / parts, part = task % parts;
      advance<T>(in, row, {heads * part / parts, heads * (part + 1) / parts}, &u[row * prepared],
                 y.at<T>(row), state.at<T>(row));
    });
  });
}

}  // namespace hopgt
