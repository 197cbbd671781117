// Mamba-2's scan, as matrix products over chunks of steps. For each head:
//   state_t = exp(log_decay_t) state_{t-1} + size_t x_t B_tᵀ,   y_t = state_t C_t + D x_t
#pragma once

#include "view.h"

namespace hopgt {

// All are float32 or all float64, and their last dimension is contiguous.
struct SsdTensors {
  View x;                // [b, L, heads, p]
  View size, log_decay;  // [b, L, heads]
  View B, C;             // [b, L, groups, n]
  View D;                // [heads], or None
  View initial;          // [sequences, heads, p, n], or None
};

// A group's heads are cut into `blocks`, which threads take apart. `cu_seqlens` is None or
// contiguous int64. `checkpoints` is None or [b L / 64 + 1, heads, n, p]: the state before each
// chunk that is not its sequence's first.
void ssd_scan_forward(SsdTensors inputs, View cu_seqlens, int64_t blocks, View y, View final,
                      View checkpoints, int threads);

// In `grads`, D is [b, L, heads], and B and C are [b, L, groups * blocks, n]. The caller sums them.
void ssd_scan_backward(SsdTensors inputs, View cu_seqlens, int64_t blocks, View dy, View dfinal,
                       View checkpoints, SsdTensors grads, int threads);

}  // namespace hopgt
