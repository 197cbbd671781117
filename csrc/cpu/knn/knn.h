// Exact K nearest neighbours.
#pragma once

#include "../../knn.h"

namespace hopgt::knn {

// For contiguous features, `magnitude` may be NaN. It is then found here, and the result
// says whether they are finite.
bool search(Problem problem, int threads);

// The shortcut of hopgt/ops/knn_shortcut.py. The batches are int64, and both or neither are None.
// This gives -1 unless they ascend from 0 or more.
int64_t count_edges(View batch_x, View batch_y, int64_t k, bool skip_self);

// `y` is None for a self-search. Gives false unless the batches are such and the features finite.
bool search_sorted(View x, View y, View batch_x, View batch_y, int64_t k, bool cosine,
                   bool skip_self, bool flip, View edges, View distances, int threads);

}  // namespace hopgt::knn
