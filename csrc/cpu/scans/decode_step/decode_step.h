// One token through the convolution, the state and the gate of a Mamba or Mamba-2 block.
#pragma once

#include "view.h"

namespace hopgt {

// hopgt/reference/decode_step.py has the shapes. All are float32 or all float64. The rows of x, z
// and dt have any stride, and the others are contiguous.
struct StepInputs {
  View x, z, dt, conv_state, state, conv_weight, conv_bias, x_proj, dt_proj, dt_bias, A_log, D;
};

void decode_step(StepInputs inputs, double lowest, double highest, View y, View conv_state,
                 View state, int threads);

}  // namespace hopgt
