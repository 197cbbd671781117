// The edges that a search can follow, grouped by destination.
#pragma once

#include <optional>
#include <utility>

#include "cpu/searches/hop_partition/arrays.h"
#include "sets.h"

namespace hopgt {

// The lowest and the highest of contiguous int64 indices, or 0 and -1 if there are none.
std::pair<int64_t, int64_t> index_bounds(View indices, int threads);

class HopGraph {
 public:
  // Where `targets` are given and few, it leaves out the edges that they do not reach.
  HopGraph(View edge_index, int64_t num_nodes, View targets, int64_t num_hops, bool with_ids,
           int threads);

  InEdges edges() const { return {starts_.view(), sources_->view(), ids_ ? ids_->view() : View{}}; }

 private:
  OwnedView<int64_t> starts_;
  std::optional<OwnedView<int32_t>> sources_;
  std::optional<OwnedView<int64_t>> ids_;
};

}  // namespace hopgt
