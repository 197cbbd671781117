// A cache-blocked float32 matrix product, for tall and narrow operands.
#include "cpu/matmul/matmul.h"

#include <algorithm>
#include <array>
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

// Prefetches the memory of a later step, a share after each finished row.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const float* first, int64_t values, int64_t shares)
      : next_(first), share_(ceil_div(ceil_div(values, shares), kLine) * kLine) {}

  HOPGT_INLINE void fetch() {
    for (const float* end = next_ + share_; next_ < end; next_ += kLine)
      __builtin_prefetch(next_, 0, 2);
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(float);
  const float* next_ = nullptr;
  int64_t share_ = 0;
};

// Adds the terms from `first` on to a chunk of columns for `rows` rows of `a`, and their
// `places` in `before` and `out`.
template <class V, int N>
[[gnu::noinline]] void add_step(const View& a, int rows, const View& b, int64_t first,
                                int64_t depth, int64_t column, Rows<const float> before,
                                Rows<float> out, const int64_t* places, float* column_sums,
                                std::array<Lookahead, 2>& ahead) {
  using C = Chunk<V, N>;
  const int64_t width = std::min<int64_t>(C::kWidth, b.shape[1] - column);
  alignas(64) float panel[kDepth][C::kWidth];
  C total = {};
  for (int64_t t = 0; t < depth; ++t) {
    const C row = C::load_first(b.at<float>(first + t, column), width);
    row.store(panel[t]);
    for (int i = 0; i < N; ++i) total[i] += row[i];
  }
  if (column_sums) {
    const C earlier = C::load_first(column_sums + column, width);
    for (int i = 0; i < N; ++i) total[i] += earlier[i];
    total.store_first(column_sums + column, width);
  }
  const auto left = [from = a.at<float>(0, first), row_step = a.stride[0], step = a.stride[1],
                     rows](int row, int64_t t) {
    return from[std::min(row, rows - 1) * row_step + t * step];
  };
  const auto finish = [=, &ahead](int row, int64_t, C sum) HOPGT_INLINED {
    for (Lookahead& stream : ahead) stream.fetch();
    if (before) {
      const C earlier = C::load_first(before[places[row]] + column, width);
      for (int i = 0; i < N; ++i) sum[i] += earlier[i];
    }
    sum.store_first(out[places[row]] + column, width);
  };
  product(
      rows, depth, left, {panel[0], C::kWidth}, 0, C{}, [](int64_t, float x, V y) { return x * y; },
      finish);
}

// Adds the terms from `begin` to `end` to up to kRows rows of the contiguous `out`.
void add_band(const View& a, const View& b, const View& bias, float* out, const int64_t* out_rows,
              bool has_sums, int64_t row, int64_t begin, int64_t end) {
  const int64_t rows = a.shape[0], depth = a.shape[1], width = b.shape[1];
  const int count = static_cast<int>(std::min(kRows, rows - row));
  View band = a;
  band.pointer = a.at<float>(row);
  int64_t places[kRows];
  for (int i = 0; i < count; ++i) places[i] = out_rows ? out_rows[row + i] : row + i;
  const Rows<float> to(out, width);
  Rows<const float> before(bias.at<float>(), bias.rank == 2 ? bias.stride[0] : 0);

  float* const sums = has_sums && row == 0 ? to[rows] : nullptr;
  if (sums) std::fill_n(sums, width, 0.0f);

  // Ahead lie the next band's rows or, for a weight's gradient, the next step's terms.
  const int64_t shares = count * ceil_div<int64_t>(width, kLanes * kVectors);  // In each step.
  std::array<Lookahead, 2> ahead;
  if (a.stride[0] == depth && row + 2 * kRows <= rows) {
    const int64_t all_shares = shares * ceil_div(end - begin, kDepth);
    ahead = {Lookahead(a.at<float>(row + kRows), kRows * depth, all_shares),
             Lookahead(to[places[kRows - 1] + 1], kRows * width, all_shares)};
  }
  for (int64_t first = begin; first < end; first += kDepth) {
    if (a.stride[1] == rows && b.stride[0] == width && first + 2 * kDepth <= end) {
      ahead = {Lookahead(a.at<float>(0, first + kDepth), kDepth * rows * (count == rows), shares),
               Lookahead(b.at<float>(first + kDepth), kDepth * width, shares)};
    }
    for_each_whole_chunk<float, kVectors>(
        ceil_div<int64_t>(width, kLanes) * kLanes, [&]<class V, int N>(int64_t column) {
          const int64_t terms = std::min(kDepth, end - first);
          add_step<V, N>(band, count, b, first, terms, column, before, to, places, sums, ahead);
        });
    before = {to.first, width};
    check_interrupt();
  }
}

}  // namespace

bool matmul_beats_mkl() { return simd::kBytes == 64 && simd::is_amd(); }

void matmul(View a, View b, View bias, View out, View out_rows, int threads) {
  const int64_t rows = a.shape[0], depth = a.shape[1], width = b.shape[1];
  threads =
      static_cast<int>(std::clamp<int64_t>(rows * depth * width / kMinThreadWork, 1, threads));
  // A weight's gradient has few rows, so threads split the inner dimension instead.
  const int64_t parts =
      rows < depth && !out_rows
          ? std::min(ceil_div<int64_t>(threads, std::max<int64_t>(rows / kRows, 1)), depth)
          : 1;
  const int64_t run = kRows * std::clamp<int64_t>(rows / kRows / (4 * threads), 1, 16);
  const int64_t runs = ceil_div(rows, run);
  const bool has_sums = !out_rows && out.shape[0] > rows;
  std::vector<float> partial((parts - 1) * out.numel());
  prefer_huge_pages<float>(out);
  parallel_for(runs * parts, threads, [&](int64_t task, int) {
    const int64_t part = task / runs, first = task % runs * run;
    float* const all = part ? partial.data() + (part - 1) * out.numel() : out.at<float>();
    for (int64_t row = first; row < std::min(first + run, rows); row += kRows)
      add_band(a, b, part ? View{} : bias, all, out_rows.at<int64_t>(), has_sums, row,
               depth * part / parts, depth * (part + 1) / parts);
  });
  for (int64_t part = 1, size = out.numel(); part < parts; ++part) {
    float* total = out.at<float>();
    std::transform(total, total + size, partial.data() + (part - 1) * size, total, std::plus{});
  }
}

}  // namespace hopgt
