// Starts kernels. Under test, <cuda_runtime.h> is the one in tests/emulator, which runs them on the
// host. So kernels start through `launch`, not <<<>>>, and reach dynamic shared memory through
// `dynamic_shared`.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/device.h"
#include "view.h"

namespace hopgt::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the runtime would report it again.
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// The most dynamic shared memory that a block of `kernel` can have on the current device.
template <class Kernel>
int64_t dynamic_shared_limit(Kernel* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
         static_cast<int64_t>(attributes.sharedSizeBytes);
}

// Queues `kernel` on `stream`. An empty grid does nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
            Stream stream, const Arguments&... arguments) {
  if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0) return;
  if (shared_bytes > 0) {
    // Always the same value, so that host threads cannot lower it under one another.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(dynamic_shared_limit(kernel))));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = blocks;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Of a float32 or float64 matrix with adjacent columns.
__device__ inline double feature(const View& matrix, int64_t row, int64_t column) {
  return matrix.dtype == DType::kFloat32 ? matrix.at<float>(row)[column]
                                         : matrix.at<double>(row)[column];
}

// The `shared_bytes` of the launch, aligned to 16.
template <class T>
__device__ T* dynamic_shared() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) unsigned char memory[];
  return reinterpret_cast<T*>(memory);
#else
  return static_cast<T*>(emulator::shared_memory);
#endif
}

}  // namespace hopgt::cuda
