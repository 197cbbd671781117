// A small graph's whole partition in one call, for the bindings. Allocating its five tensors in
// torch, and passing them in, would take longer than the search.
#pragma once

#include <pybind11/numpy.h>

#include <numeric>

#include "casters.h"
#include "cpu/hop_partition/hop_partition.h"

namespace hopgt {

// Uninitialised, with one or two dimensions.
template <class T>
std::pair<py::array, View> new_array(int rank, int64_t rows, int64_t columns = 1) {
  const std::vector<py::ssize_t> shape{rows, columns};
  py::array_t<T> array(py::array::ShapeContainer(shape.begin(), shape.begin() + rank));
  const DType dtype = sizeof(T) == 4 ? DType::kInt32 : DType::kInt64;
  const View view{array.mutable_data(), dtype, rank, {rows, columns}, {columns, 1}};
  return {std::move(array), view};
}

// The targets and the four arrays of `Sets`, and the number of nodes, which is found here if it is
// given as -1. None unless the graph is small and all indices are in range. They are contiguous.
inline py::object partition_small_graph(View edge_index, int64_t num_hops, int64_t num_nodes,
                                        View chosen) {
  constexpr int64_t kMostEdges = 1 << 16, kMostNodes = 1 << 16, kMostHops = 32;
  constexpr int64_t kMostSteps = 1 << 20;  // With more, other threads could help.
  const int64_t edges = edge_index.shape[1];
  const auto is_small = [&](int64_t nodes) {
    const int64_t rows = chosen ? chosen.numel() : nodes;
    return nodes <= kMostNodes && rows <= kMostSteps / (edges + nodes + kMostHops);
  };
  if (edges > kMostEdges || num_hops > kMostHops || !is_small(std::max<int64_t>(num_nodes, 0))) {
    return py::none();
  }
  const auto [lowest_end, highest_end] = index_bounds(edge_index, 1);
  const auto [lowest_target, highest_target] = index_bounds(chosen, 1);
  const int64_t highest = std::max(highest_end, highest_target);
  if (std::min(lowest_end, lowest_target) < 0 || highest >= kMostNodes) return py::none();
  if (num_nodes < 0) num_nodes = highest + 1;
  if (highest >= num_nodes || !is_small(num_nodes)) return py::none();

  const int64_t rows = chosen ? chosen.numel() : num_nodes;
  const auto targets = new_array<int64_t>(1, rows);
  int64_t* const ids = targets.second.at<int64_t>();
  chosen ? void(std::copy_n(chosen.at<int64_t>(), rows, ids)) : std::iota(ids, ids + rows, 0);
  const auto search = prepare_hops(edge_index, num_nodes, chosen, num_hops, num_nodes, 0, false, 1);
  const auto counts = new_array<int64_t>(2, rows, num_hops + 1);
  const auto starts = new_array<int64_t>(2, rows, num_hops + 1);
  const auto [listed, dense] = count_hops(*search, targets.second, counts.second, starts.second, 1);
  const auto members = new_array<int32_t>(1, listed);
  const auto bitmaps = new_array<int64_t>(2, dense, ceil_div<int64_t>(num_nodes, 64));
  fill_hops(*search, members.second, bitmaps.second, 1);
  return py::make_tuple(
      py::make_tuple(targets.first, counts.first, starts.first, members.first, bitmaps.first),
      num_nodes);
}

}  // namespace hopgt
