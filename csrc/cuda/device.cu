#include "cuda/launch.cuh"

namespace hopgt::cuda {
namespace {

__global__ void probe() {}

}  // namespace

int multiprocessors() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  return device_attribute(cudaDevAttrMultiProcessorCount);
}

}  // namespace hopgt::cuda
