// The arguments of farthest point sampling, shared by the CPU and CUDA kernels.
#pragma once

#include "view.h"

namespace hopgt {

// A graph's rows, the first of them to pick, and its places in the result.
struct SampledGraph {
  int64_t begin, end, first, out_begin, out_end;
};

struct FarthestPoints {
  View x;       // float32 or float64 [N, D] with adjacent columns, sorted by graph.
  View graphs;  // int64 [graphs, 5]: the fields of SampledGraph. None is empty.
  View out;     // int64: the picked rows.

  HOPGT_SHARED SampledGraph graph(int64_t index) const {
    const int64_t* row = graphs.at<int64_t>(index);
    return {row[0], row[1], row[2], row[3], row[4]};
  }
};

}  // namespace hopgt
