#include "cuda/launch.cuh"

namespace hopgt::cuda {
namespace {

__global__ void probe() {}

}  // namespace

std::tuple<int, int> device_limits() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  return {device_attribute(cudaDevAttrMultiProcessorCount),
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

}  // namespace hopgt::cuda
