// The little of the CUDA runtime that bindings.cpp needs, so that it compiles without CUDA headers.
#pragma once

#include <cstdint>

namespace hopgt::cuda {

// A cudaStream_t of the current device. It is the last argument of every launcher.
using Stream = uintptr_t;

// Those of the current device. Throws if the driver or the device cannot run this module's kernels.
int multiprocessors();

}  // namespace hopgt::cuda
