// Stands in for CUDA's header of this name, so that a host compiler can build and run csrc/cuda.
// It has what those sources use. The device has the least shared memory of any that hopgt supports.
#pragma once

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "intrinsics.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // Blocks run one at a time.

using cudaStream_t = struct CUstream_st*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;

// The values are the device's answers.
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 3,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 99 * 1024,
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaFuncAttributes {
  size_t sharedSizeBytes = 0;  // Static shared memory is not counted. nvcc limits it to 48 KB.
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

constexpr uintptr_t kStream = 0x57;  // What __init__.py reports as torch's current stream.

template <class Kernel>
size_t& dynamic_shared_allowance(Kernel* kernel) {
  thread_local std::unordered_map<Kernel*, size_t> bytes;
  return bytes.try_emplace(kernel, 48 * 1024).first->second;
}

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t status) { return status; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return *attributes = {}, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  if (bytes > cudaDevAttrMaxSharedMemoryPerBlockOptin) return "too much shared memory";
  return emulator::dynamic_shared_allowance(kernel) = bytes, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of kernel parameters");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  const auto [blocks, threads, shared_bytes, stream] = *config;
  const uint64_t block_size = uint64_t{threads.x} * threads.y * threads.z;
  if (block_size == 0 || block_size > 1024 || threads.z > 64) return "invalid block size";
  if (std::min({blocks.x, blocks.y, blocks.z}) == 0 || blocks.x > 0x7FFFFFFF ||
      std::max(blocks.y, blocks.z) > 65535) {
    return "invalid grid size";
  }
  if (shared_bytes > emulator::dynamic_shared_allowance(kernel)) return "too much shared memory";
  if (reinterpret_cast<uintptr_t>(stream) != emulator::kStream) return "not the current stream";
  ++emulator_launches;
  const std::tuple<Parameters...> parameters(arguments...);
  return emulator::run_grid(blocks, threads, shared_bytes, [&] { std::apply(kernel, parameters); });
}
