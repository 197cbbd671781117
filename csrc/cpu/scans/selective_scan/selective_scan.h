// The selective scan. hopgt/reference/selective_scan.py is its definition.
#pragma once

#include "view.h"

namespace hopgt {

// The differentiable arguments, or their gradients. B and C are [d, n], [b, n, L] or
// [b, groups, n, L], with the same groups where both vary with time.
struct ScanTensors {
  View u, delta, A, B, C, D, z, delta_bias, initial_state;
};

// `checkpoints`, [chunks, n, d], gets the state before each chunk. It and `last_state` may be None.
// The last state of an empty sequence is not written. No size may be zero, except n.
void selective_scan_forward(const ScanTensors& inputs, const View& cu_seqlens, bool softplus,
                            bool reverse, const View& y, const View& last_state,
                            const View& checkpoints, int threads);

void selective_scan_backward(const ScanTensors& inputs, const View& cu_seqlens, bool softplus,
                             bool reverse, const View& grad_y, const View& grad_last_state,
                             const View& checkpoints, const ScanTensors& grads, int threads);

}  // namespace hopgt
