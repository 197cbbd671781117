#include "cpu/searches/knn/half_precision.h"

#include "cpu/pages.h"
#include "cpu/searches/knn/runs.h"

namespace hopgt::knn {

Widened::Widened(const View& rows, int threads) : view_(rows) {
  if (!rows.is_half()) return;
  values_ = allocate<float>(rows.numel());
  view_ = {values_.get(), DType::kFloat32, 2, {rows.shape[0], rows.shape[1]}, {rows.shape[1], 1}};
  prefer_huge_pages<float>(view_);
  const auto widen = [&]<class Format>(Format) {
    for_each_run<Half<Format>>(rows, threads, [&](const auto* from, int64_t first, int64_t size) {
      float* const to = &values_[first];
      int64_t i = 0;
      for (; i + kFloats <= size; i += kFloats) store(to + i, load_whole(from + i));
      std::copy(from + i, from + size, to + i);
    });
  };
  rows.dtype == DType::kFloat16 ? widen(simd::Float16{}) : widen(simd::BFloat16{});
}

}  // namespace hopgt::knn
