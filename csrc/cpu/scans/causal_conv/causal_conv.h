// Mamba's convolution and its SiLU. hopgt/reference/causal_conv.py is its definition.
#pragma once

#include "view.h"

namespace hopgt {

// No size may be zero.
void causal_conv_forward(const View& x, const View& weight, const View& bias,
                         const View& cu_seqlens, bool reverse, const View& y, int threads);

void causal_conv_backward(const View& x, const View& weight, const View& bias,
                          const View& cu_seqlens, bool reverse, const View& grad_y,
                          const View& grad_x, const View& grad_weight, const View& grad_bias,
                          int threads);

}  // namespace hopgt
