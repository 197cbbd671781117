// The launcher of farthest point sampling.
#pragma once

#include "../../fps.h"
#include "cuda/device.h"

namespace hopgt::cuda {

// `distances` is scratch space: float64 [N].
void fps(FarthestPoints problem, View distances, Stream stream);

}  // namespace hopgt::cuda
