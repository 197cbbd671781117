// What the bindings need of the CUDA runtime. They are plain C++ and see none of its headers.
#pragma once

#include <cstdint>
#include <tuple>

namespace hopgt::cuda {

// A cudaStream_t of the current device. It is the last argument of every launcher.
using Stream = uintptr_t;

// The current device's multiprocessors, and the bytes of shared memory that a block can have.
// Throws if the driver or the device cannot run this module's kernels.
std::tuple<int, int> device_limits();

}  // namespace hopgt::cuda
