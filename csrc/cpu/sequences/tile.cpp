#include "cpu/sequences/tile.h"

#include <algorithm>

namespace hopgt {
namespace {

using namespace simd;
using Floats = Vec<float>;
using Bits = Vec<uint32_t>;
using Halves = Vec<uint16_t, kLanes<float>>;

// A format has the vector that lies in memory, and converts it to and from the one computed with.
template <class V>
struct Plain {
  using Stored = V;
  static V widen(V value) { return value; }
  static V narrow(V value) { return value; }
};

struct BFloat16 {
  using Stored = Halves;
  static Floats widen(Halves value) { return (Floats)(__builtin_convertvector(value, Bits) << 16); }
  static Halves narrow(Floats value) {
    const Bits bits = (Bits)value, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? nearest_even : splat<Bits>(0x7FC0), Halves);
  }
};

struct Float16 {
  using Stored = Halves;
#if defined(__AVX512F__)
  static Floats widen(Halves value) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)value); }
  static Halves narrow(Floats value) { return (Halves)_mm512_maskz_cvtps_ph(0xFFFF, value, 0); }
#elif defined(__AVX2__)
  static Floats widen(Halves value) { return _mm256_cvtph_ps((__m128i)value); }
  static Halves narrow(Floats value) { return (Halves)_mm256_cvtps_ph(value, 0); }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  // The floats just above 1/2 are 2^-24 apart, as the subnormal halves are.
  static constexpr uint32_t kOneHalf = 126 << 23;

  static Floats widen(Halves value) {
    const Bits bits = __builtin_convertvector(value, Bits), size = bits & 0x7FFF;
    const Bits normal = (size << 13) + kRebias, small = (Bits)((Floats)(size | kOneHalf) - 0.5f);
    const Bits magnitude = size < 0x400 ? small : size < 0x7C00 ? normal : normal + kRebias;
    return (Floats)(magnitude | bits >> 15 << 31);
  }
  static Halves narrow(Floats value) {
    const Bits size = (Bits)value & 0x7FFFFFFF;
    const Bits normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
    const Bits small = (Bits)((Floats)size + 0.5f) - kOneHalf;
    const Bits number = (Floats)size < 0x1p-14f ? small : min(normal, splat<Bits>(0x7C00));
    const Bits magnitude = value == value ? number : splat<Bits>(0x7E00);
    return __builtin_convertvector(magnitude | (Bits)value >> 31 << 15, Halves);
  }
#endif
};

template <class V, class Body>
HOPGT_INLINE void with_format(DType dtype, Body body) {
  if constexpr (!kIsDouble<V>) {
    if (dtype == DType::kBFloat16) return body(BFloat16{});
    if (dtype == DType::kFloat16) return body(Float16{});
  }
  body(Plain<V>{});
}

template <class S>
__attribute__((noinline)) S gather(const Scalar<S>* from, int64_t stride, int count) {
  if (stride == 0 && count == kSize<S>) return splat<S>(*from);
  S value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane * stride];
  return value;
}

template <class S>
__attribute__((noinline)) void scatter(Scalar<S>* to, int64_t stride, int count, S value) {
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = value[lane];
}

// Neither of these touches memory past `count` adjacent elements.
template <class S>
HOPGT_INLINE S load_first(const Scalar<S>* from, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1 << count) - 1;
  if constexpr (std::is_same_v<S, Floats>) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (std::is_same_v<S, Halves>) return (S)_mm256_maskz_loadu_epi16(mask, from);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<S, Floats>) {
    return _mm256_maskload_ps(from, (__m256i)(iota<Vec<int>>() < count));
  }
#endif
  return count == kSize<S> ? load<S>(from) : gather<S>(from, 1, count);
}

template <class S>
HOPGT_INLINE void store_first(Scalar<S>* to, int count, S value) {
#ifdef __AVX512F__
  const __mmask16 mask = (1 << count) - 1;
  if constexpr (std::is_same_v<S, Floats>) return _mm512_mask_storeu_ps(to, mask, value);
  if constexpr (std::is_same_v<S, Halves>)
    return _mm256_mask_storeu_epi16(to, mask, (__m256i)value);
#endif
  count == kSize<S> ? store(to, value) : scatter(to, 1, count, value);
}

// Whether squares should be moved along the rows and transposed.
bool is_transposed(const Window& window) {
  return window.row_stride == 1 && window.lane_stride != 1 && window.rows > 1;
}

}  // namespace

template <class V>
void load_tile(const View& tensor, const Window& window, V* tile, int64_t step) {
  with_format<V>(tensor.dtype, [&]<class Format>(Format) {
    using S = typename Format::Stored;
    const auto [offset, row_stride, lane_stride, rows, lanes] = window;
    const auto* from = tensor.at<Scalar<S>>() + offset;
    if (!is_transposed(window)) {
      for (int64_t row = 0; row < rows; ++row, from += row_stride) {
        tile[row * step] = Format::widen(lane_stride == 1 ? load_first<S>(from, lanes)
                                                          : gather<S>(from, lane_stride, lanes));
      }
      return;
    }
    for (int64_t row = 0; row < rows; row += kSize<V>) {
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
  });
}

template <class V>
void store_tile(const View& tensor, const Window& window, const V* tile, int64_t step) {
  with_format<V>(tensor.dtype, [&]<class Format>(Format) {
    const auto [offset, row_stride, lane_stride, rows, lanes] = window;
    auto* to = tensor.at<Scalar<typename Format::Stored>>() + offset;
    if (!is_transposed(window)) {
      for (int64_t row = 0; row < rows; ++row, to += row_stride) {
        const auto value = Format::narrow(tile[row * step]);
        lane_stride == 1 ? store_first(to, lanes, value) : scatter(to, lane_stride, lanes, value);
      }
      return;
    }
    for (int64_t row = 0; row < rows; row += kSize<V>) {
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
  });
}

template void load_tile(const View&, const Window&, Vec<float>*, int64_t);
template void load_tile(const View&, const Window&, Vec<double>*, int64_t);
template void store_tile(const View&, const Window&, const Vec<float>*, int64_t);
template void store_tile(const View&, const Window&, const Vec<double>*, int64_t);

}  // namespace hopgt
