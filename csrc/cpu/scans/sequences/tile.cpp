#include "cpu/scans/sequences/tile.h"

#include "cpu/simd/half_precision.h"
#include "cpu/simd/partial.h"
#include "cpu/simd/shuffles.h"

namespace hopgt {
namespace {

using namespace simd;

template <class S>
HOPGT_INLINE S gather_all(const Scalar<S>* from, int64_t stride) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return S{from[I * stride]...};
  }(std::make_integer_sequence<int, kSize<S>>{});
}

template <class S>
__attribute__((noinline)) S gather(const Scalar<S>* from, int64_t stride, int count) {
  if (count == kSize<S>) return stride == 0 ? splat<S>(*from) : gather_all<S>(from, stride);
  Scalar<S> values[kSize<S>] = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane * stride];
  return load<S>(values);
}

template <class S>
__attribute__((noinline)) void scatter(Scalar<S>* to, int64_t stride, int count, S value) {
  HOPGT_UNROLL
  for (int lane = 0; lane < kSize<S>; ++lane) {
    if (lane < count) to[lane * stride] = value[lane];
  }
}

// Whether squares should be moved along the rows and transposed.
bool is_transposed(const Window& window) {
  return window.row_stride == 1 && window.lane_stride != 1 && window.rows > 1;
}

// Short sequences, end to end, are a few interleaved rows. Calls `body` with their count as a
// constant, and returns whether it did.
template <class V, class Body>
HOPGT_INLINE bool with_interleaved_rows(const Window& window, Body body) {
  if constexpr (!kIsDouble<V>) {
    if (is_transposed(window) && window.lane_stride == window.rows && window.lanes == kSize<V>) {
      constexpr int kFewest = 2, kMost = 8;
      unrolled<kMost - kFewest + 1>([&]<int I>() {
        if (window.rows == kFewest + I) body(std::integral_constant<int, kFewest + I>{});
      });
      return window.rows <= kMost;
    }
  }
  return false;
}

// Up to this many rows move an element at a time, which then beats transposing a square.
constexpr int kFewRows = 3;

template <class Format, class V, class S = typename Format::Stored>
void load_matrix(const Scalar<S>* from, const Window& window, V* tile, int64_t step) {
  const int64_t row_stride = window.row_stride, lane_stride = window.lane_stride,
                rows = window.rows;
  const int lanes = window.lanes;
  int64_t row = 0;
  if (is_transposed(window)) {
    for (; row + kFewRows < rows; row += kSize<V>) {
      const int count = std::min<int64_t>(kSize<V>, rows - row);
      V square[kSize<V>];
      HOPGT_UNROLL
      for (int i = 0; i < kSize<V>; ++i) {
        square[i] =
            i < lanes ? Format::widen(load_first<S>(from + i * lane_stride + row, count)) : V{};
      }
      transpose(square);
      HOPGT_UNROLL
      for (int i = 0; i < kSize<V>; ++i) {
        if (i < count) tile[(row + i) * step] = square[i];
      }
    }
  }
  if (lane_stride == 1 && lanes == kSize<V>) {
    for (; row < rows; ++row) tile[row * step] = Format::widen(load<S>(from + row * row_stride));
  }
  for (; row < rows; ++row) {
    const auto* at = from + row * row_stride;
    tile[row * step] = Format::widen(lane_stride == 1 ? load_first<S>(at, lanes)
                                                      : gather<S>(at, lane_stride, lanes));
  }
}

template <class Format, class V, class S = typename Format::Stored>
void store_matrix(Scalar<S>* to, const Window& window, const V* tile, int64_t step) {
  const int64_t row_stride = window.row_stride, lane_stride = window.lane_stride,
                rows = window.rows;
  const int lanes = window.lanes;
  int64_t row = 0;
  if (is_transposed(window)) {
    for (; row + kFewRows < rows; row += kSize<V>) {
      const int count = std::min<int64_t>(kSize<V>, rows - row);
      V square[kSize<V>];
      HOPGT_UNROLL
      for (int i = 0; i < kSize<V>; ++i) square[i] = i < count ? tile[(row + i) * step] : V{};
      transpose(square);
      HOPGT_UNROLL
      for (int i = 0; i < kSize<V>; ++i) {
        if (i < lanes) store_first(to + i * lane_stride + row, count, Format::narrow(square[i]));
      }
    }
  }
  if (lane_stride == 1 && lanes == kSize<V>) {
    for (; row < rows; ++row) store(to + row * row_stride, Format::narrow(tile[row * step]));
  }
  for (; row < rows; ++row) {
    auto* at = to + row * row_stride;
    const S value = Format::narrow(tile[row * step]);
    lane_stride == 1 ? store_first(at, lanes, value) : scatter(at, lane_stride, lanes, value);
  }
}

}  // namespace

template <class V>
void load_tile(const View& tensor, const Window& window, V* tile, int64_t step) {
  with_format<V>(tensor.dtype, [&]<class Format>(Format) {
    using S = typename Format::Stored;
    const auto* from = tensor.at<Scalar<S>>() + window.offset;
    const auto load_short = [=, repeats = window.repeats,
                             stride = window.repeat_stride](auto count) {
      for (int i = 0; i < repeats; ++i) {
        V flat[count()];
        // GCC would make a loop a memcpy in narrower pieces, which then stall the loads.
        unrolled<count>(
            [&]<int I>() { flat[I] = Format::widen(load<S>(from + i * stride + I * kSize<V>)); });
        deinterleave<count>(flat, tile + i * count * step, step);
      }
    };
    if (with_interleaved_rows<V>(window, load_short)) return;
    for (int i = 0; i < window.repeats; ++i) {
      load_matrix<Format>(from + i * window.repeat_stride, window, tile + i * window.rows * step,
                          step);
    }
  });
}

template <class V>
void store_tile(const View& tensor, const Window& window, const V* tile, int64_t step) {
  with_format<V>(tensor.dtype, [&]<class Format>(Format) {
    auto* to = tensor.at<Scalar<typename Format::Stored>>() + window.offset;
    const auto store_short = [=, repeats = window.repeats,
                              stride = window.repeat_stride](auto count) {
      for (int i = 0; i < repeats; ++i) {
        V flat[count()];
        interleave<count>(tile + i * count * step, step, flat);
        unrolled<count>(
            [&]<int I>() { store(to + i * stride + I * kSize<V>, Format::narrow(flat[I])); });
      }
    };
    if (with_interleaved_rows<V>(window, store_short)) return;
    for (int i = 0; i < window.repeats; ++i) {
      store_matrix<Format>(to + i * window.repeat_stride, window, tile + i * window.rows * step,
                           step);
    }
  });
}

template void load_tile(const View&, const Window&, Vec<float>*, int64_t);
template void load_tile(const View&, const Window&, Vec<double>*, int64_t);
template void store_tile(const View&, const Window&, const Vec<float>*, int64_t);
template void store_tile(const View&, const Window&, const Vec<double>*, int64_t);

}  // namespace hopgt
