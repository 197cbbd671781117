// How the kernels see a graph (edges grouped by destination) and its sets (lists or bitmaps).
// hopgt/sets.py describes the layout of the sets. All tensors are contiguous.
#pragma once

#include "view.h"

namespace hopgt {

struct InEdges {
  View starts, sources, edge_ids;

  HOPGT_SHARED int64_t num_rows() const { return starts.shape[0] - 1; }
};

struct Sets {
  View counts, starts, members, bitmaps;
};

HOPGT_SHARED bool is_bitmap(int64_t hop, int64_t count, int64_t num_nodes) {
  return hop >= 2 && count > num_nodes / 32;
}

}  // namespace hopgt
