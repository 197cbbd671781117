// Dot-product attention within each of many very short sequences.
#pragma once

#include "view.h"

namespace hopgt {

constexpr int kMostTokens = 16;

// All are contiguous, in float32 or float64. `qkv` and its gradient are [sequences · tokens,
// 3 · heads · width], and `out` and its gradient [sequences · tokens, heads · width].
void token_attention_forward(View qkv, int tokens, int64_t heads, View out, int threads);
void token_attention_backward(View qkv, int tokens, int64_t heads, View grad_out, View grad_qkv,
                              int threads);

}  // namespace hopgt
