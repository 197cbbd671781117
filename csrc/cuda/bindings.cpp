// The CUDA module's functions. hopgt/_native/cuda.pyi has their Python signatures.
#include "casters.h"
#include "cuda/device.h"

PYBIND11_MODULE(cuda, module) {
  using hopgt::def_kernel;
  using namespace hopgt::cuda;
  def_kernel(module, "device_limits", &device_limits);
}
