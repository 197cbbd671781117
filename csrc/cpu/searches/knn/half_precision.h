// Reads float16 and bfloat16 features as float32.
#pragma once

#include "cpu/searches/knn/types.h"
#include "cpu/simd/half_precision.h"

namespace hopgt::knn {

template <class Format>
struct Half {
  operator float() const { return Format::widen(simd::HalfBits{bits})[0]; }

  uint16_t bits;
};

template <class Stored>
using Computed = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// `with_real_type`, for the half types too.
void with_stored_type(const View& view, auto body) {
  if (view.dtype == DType::kBFloat16) return body(Half<simd::BFloat16>{});
  if (view.dtype == DType::kFloat16) return body(Half<simd::Float16>{});
  with_real_type(view, body);
}

HOPGT_INLINE Floats load_whole(const float* from) { return load<Floats>(from); }
HOPGT_INLINE Doubles load_whole(const double* from) { return load<Doubles>(from); }

template <class Format>
HOPGT_INLINE Floats load_whole(const Half<Format>* from) {
  return Format::widen(load<simd::HalfBits>(&from->bits));
}

template <class Format>
HOPGT_INLINE Floats load_first(const Half<Format>* from, int count) {
  return Format::widen(simd::load_first<simd::HalfBits>(&from->bits, count));
}

template <class Format>
HOPGT_INLINE Doubles load_doubles(const Half<Format>* from) {
  simd::HalfBits values = {};
  std::memcpy(&values, from, sizeof(*from) * kDoubles);
  return __builtin_convertvector(simd::half<0>(Format::widen(values)), Doubles);
}

// A contiguous float32 copy of a half matrix, or else the matrix itself.
class Widened {
 public:
  Widened(const View& rows, int threads);

  const View& view() const { return view_; }

 private:
  std::unique_ptr<float[]> values_;
  View view_;
};

}  // namespace hopgt::knn
