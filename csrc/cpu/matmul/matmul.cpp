#include "cpu/matmul/matmul.h"

#include <algorithm>
#include <vector>

#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/simd/chunks.h"
#include "cpu/simd/processor.h"

namespace hopgt {
namespace {

constexpr int kLanes = simd::kLanes<float>, kVectors = simd::kRegisters / 8;
constexpr int64_t kRows = 128, kDepth = 64;  // Of a step, whose operands stay in L1.
constexpr int64_t kMinThreadWork = 1 << 20;  // Terms.

// Adds the terms from `first` on to a chunk of columns in the `rows` rows of `a` and `out`.
template <class V, int N>
[[gnu::noinline]] void add_step(const View& a, int rows, const View& b, int64_t first,
                                int64_t depth, int64_t column, Rows<const float> before,
                                Rows<float> out) {
  using C = Chunk<V, N>;
  const int64_t width = std::min<int64_t>(C::kWidth, b.shape[1] - column);
  alignas(64) float panel[kDepth][C::kWidth];
  for (int64_t t = 0; t < depth; ++t)
    C::load_first(b.at<float>(first + t, column), width).store(panel[t]);
  const auto left = [from = a.at<float>(0, first), row_step = a.stride[0], step = a.stride[1],
                     rows](int row, int64_t t) {
    return from[std::min(row, rows - 1) * row_step + t * step];
  };
  const auto finish = [=](int row, int64_t, C sum) HOPGT_INLINED {
    if (before) {
      const C earlier = C::load_first(before[row] + column, width);
      for (int i = 0; i < N; ++i) sum[i] += earlier[i];
    }
    sum.store_first(out[row] + column, width);
  };
  product(
      rows, depth, left, {panel[0], C::kWidth}, 0, C{}, [](int64_t, float x, V y) { return x * y; },
      finish);
}

}  // namespace

bool matmul_beats_mkl() { return simd::kBytes == 64 && simd::is_amd(); }

void matmul(View a, View b, View bias, View out, int threads) {
  const int64_t rows = a.shape[0], depth = a.shape[1], width = b.shape[1];
  threads =
      static_cast<int>(std::clamp<int64_t>(rows * depth * width / kMinThreadWork, 1, threads));
  // A weight's gradient has few rows, so its terms are shared out instead.
  const int64_t bands = ceil_div(rows, kRows),
                parts = rows < depth ? std::min<int64_t>(threads, depth) : 1;
  std::vector<float> partial((parts - 1) * out.numel());
  prefer_huge_pages<float>(out);
  parallel_for(bands * parts, threads, [&](int64_t task, int) {
    const int64_t part = task / bands, row = task % bands * kRows;
    const int count = static_cast<int>(std::min(kRows, rows - row));
    View band = a;
    band.pointer = a.at<float>(row);
    float* all = part ? partial.data() + (part - 1) * out.numel() : out.at<float>();
    const Rows<float> to(all + row * width, width);
    const int64_t bias_stride = bias.rank == 2 ? bias.stride[0] : 0;
    Rows<const float> before(part || !bias ? nullptr : bias.at<float>() + row * bias_stride,
                             bias_stride);
    const int64_t end = depth * (part + 1) / parts;
    for (int64_t first = depth * part / parts; first < end; first += kDepth) {
      for_each_whole_chunk<float, kVectors>(
          ceil_div<int64_t>(width, kLanes) * kLanes, [&]<class V, int N>(int64_t column) {
            add_step<V, N>(band, count, b, first, std::min(kDepth, end - first), column, before,
                           to);
          });
      before = {to.first, width};
      check_interrupt();
    }
  });
  for (int64_t part = 1, size = out.numel(); part < parts; ++part) {
    float* total = out.at<float>();
    std::transform(total, total + size, partial.data() + (part - 1) * size, total, std::plus{});
  }
}

}  // namespace hopgt
