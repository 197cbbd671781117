// The matrix products of a linear layer's forward and backward, for inputs with many rows.
#pragma once

#include "view.h"

namespace hopgt {

// out [M, N] = a [M, K] · b [K, N] + bias [N], in float32 and with K > 0. `a` has any strides, the
// rows of `b` are contiguous, and so are the others. `bias` may be None, or [M, N] and even
// `out` itself. With `out_rows`, which are distinct, row i is row out_rows[i] of those two. Without
// them, a further row of `out` gets the sum of the rows of `b`, which is the gradient of a bias.
void matmul(View a, View b, View bias, View out, View out_rows, int threads);

// Whether this is AVX-512 on an AMD processor, where MKL reaches only a third of the peak.
bool matmul_beats_mkl();

}  // namespace hopgt
