// Exact K nearest neighbours.
#pragma once

#include "../../knn.h"

namespace hopgt::knn {

// Fills the outputs of `problem`, by whichever route suits each graph.
void search(const Problem& problem, int threads);

}  // namespace hopgt::knn
