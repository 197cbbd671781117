// Farthest point sampling.
#pragma once

#include "../../../fps.h"

namespace hopgt {

void fps(FarthestPoints problem, int threads);

}  // namespace hopgt
