#include "cpu/sets/token_attention/token_attention.h"

#include <algorithm>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd/vector.h"

namespace hopgt {
namespace {

// One head of one sequence at a time. Backward recomputes the weights, so nothing is stored.
template <class Real>
class Head {
  using V = simd::Vec<Real>;
  static constexpr int kLanes = simd::kLanes<Real>;
  enum Part { kQueries, kKeys, kValues, kUpstream, kResult };

 public:
  Head(int tokens, int64_t heads, int64_t width)
      : tokens_(tokens),
        width_(width),
        stride_(heads * width),
        vectors_(ceil_div<int64_t>(width, kLanes)),
        scale_(1 / std::sqrt(static_cast<Real>(width))),
        rows_((kResult + 1) * tokens * vectors_) {}

  void forward(const Real* qkv, Real* out) {
    find_weights(qkv);
    mix<false>(weights_, kValues, out, stride_);
  }

  void backward(const Real* qkv, const Real* grad_out, Real* grad_qkv) {
    find_weights(qkv);
    read(kUpstream, grad_out, stride_);
    multiply(kUpstream, kValues, slopes_);
    for (int first = 0; first < tokens_; first += kLanes) {
      V mean = {};
      for (int key = 0; key < tokens_; ++key)
        mean += at(weights_, key, first) * at(slopes_, key, first);
      for (int key = 0; key < tokens_; ++key) {
        const V centred = at(slopes_, key, first) - mean;
        simd::store(&slopes_[key][first], at(weights_, key, first) * centred * scale_);
      }
    }
    mix<false>(slopes_, kKeys, grad_qkv, 3 * stride_);
    mix<true>(slopes_, kQueries, grad_qkv + stride_, 3 * stride_);
    mix<true>(weights_, kUpstream, grad_qkv + 2 * stride_, 3 * stride_);
  }

 private:
  using Square = Real[kMostTokens][kMostTokens];  // [key][query], so a softmax is within a lane.

  static V at(const Square& square, int key, int first) {
    return simd::load<V>(&square[key][first]);
  }

  V* row(int part, int token) { return &rows_[(part * tokens_ + token) * vectors_]; }

  // The padding of each row stays zero.
  void read(int part, const Real* from, int64_t stride) {
    for (int token = 0; token < tokens_; ++token) {
      std::memcpy(row(part, token), from + token * stride, width_ * sizeof(Real));
    }
  }

  void multiply(Part of_queries, Part of_keys, Square& dots) {
    for (int key = 0; key < tokens_; ++key) {
      for (int query = 0; query < tokens_; ++query) {
        const V *const a = row(of_queries, query), *const b = row(of_keys, key);
        V sum = a[0] * b[0];
        for (int64_t v = 1; v < vectors_; ++v) sum += a[v] * b[v];
        dots[key][query] = simd::reduce_sum(sum);
      }
    }
  }

  void find_weights(const Real* qkv) {
    for (const Part part : {kQueries, kKeys, kValues})
      read(part, qkv + part * stride_, 3 * stride_);
    multiply(kQueries, kKeys, weights_);
    for (int first = 0; first < tokens_; first += kLanes) {
      V highest = at(weights_, 0, first), sum = {}, terms[kMostTokens];
      for (int key = 1; key < tokens_; ++key)
        highest = simd::max(highest, at(weights_, key, first));
      for (int key = 0; key < tokens_; ++key) {
        sum += terms[key] = simd::exp((at(weights_, key, first) - highest) * scale_);
      }
      const V share = 1 / sum;
      for (int key = 0; key < tokens_; ++key)
        simd::store(&weights_[key][first], terms[key] * share);
    }
  }

  // Writes a weighted sum of the rows of `part` for each query, or for each key.
  template <bool ForKeys>
  void mix(const Square& weights, Part part, Real* to, int64_t stride) {
    const int tokens = tokens_;
    const int64_t vectors = vectors_;
    const V* const rows = row(part, 0);
    V* const result = row(kResult, 0);
    for (int own = 0; own < tokens; ++own) {
      for (int64_t v = 0; v < vectors; ++v) {
        V sum = {};
        for (int other = 0; other < tokens; ++other) {
          sum += (ForKeys ? weights[own][other] : weights[other][own]) * rows[other * vectors + v];
        }
        result[own * vectors + v] = sum;
      }
    }
    for (int own = 0; own < tokens; ++own) {
      std::memcpy(to + own * stride, result + own * vectors, width_ * sizeof(Real));
    }
  }

  const int tokens_;
  const int64_t width_, stride_, vectors_;
  const Real scale_;
  std::vector<V> rows_;
  alignas(64) Square weights_ = {}, slopes_ = {};
};

// Calls visit(head, row, column) with where each head of each sequence starts.
template <class Real>
void for_each_head(const View& qkv, int tokens, int64_t heads, int threads, auto visit) {
  const int64_t width = qkv.shape[1] / 3 / heads, count = qkv.shape[0] / tokens * heads;
  const int64_t task_size = ceil_div<int64_t>(1 << 16, tokens * tokens * (width + 32));
  parallel_for(ceil_div(count, task_size), threads, [&](int64_t task, int) {
    [[maybe_unused]] const simd::FlushSubnormals flush;
    Head<Real> head(tokens, heads, width);
    for (int64_t i = task * task_size; i < std::min(count, (task + 1) * task_size); ++i) {
      visit(head, i / heads * tokens, i % heads * width);
    }
  });
}

}  // namespace

void token_attention_forward(View qkv, int tokens, int64_t heads, View out, int threads) {
  with_real_type(qkv, [&]<class Real>(Real) {
    for_each_head<Real>(qkv, tokens, heads, threads, [&](auto& head, int64_t row, int64_t column) {
      head.forward(qkv.at<Real>(row, column), out.at<Real>(row, column));
    });
  });
}

void token_attention_backward(View qkv, int tokens, int64_t heads, View grad_out, View grad_qkv,
                              int threads) {
  with_real_type(qkv, [&]<class Real>(Real) {
    for_each_head<Real>(qkv, tokens, heads, threads, [&](auto& head, int64_t row, int64_t column) {
      head.backward(qkv.at<Real>(row, column), grad_out.at<Real>(row, column),
                    grad_qkv.at<Real>(row, column));
    });
  });
}

}  // namespace hopgt
