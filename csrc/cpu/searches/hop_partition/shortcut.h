// A small graph's whole partition in one call, for the bindings. The checks and the allocations of
// hopgt/ops/searches/hop_partition.py would take longer than the search. This words no error. It declines
// with None, and the general way then says what is wrong.
#pragma once

#include <memory>
#include <numeric>

#include "cpu/searches/hop_partition/bit_matrix.h"
#include "cpu/searches/hop_partition/hop_partition.h"
#include "tensors.h"

namespace hopgt {

// Indices that are not negative, as contiguous int64, or None.
struct Indices {
  static constexpr int64_t kFew = 1 << 17;

  // Few may have any strides and either dtype.
  static std::optional<Indices> of(py::handle value, int64_t most, int threads) {
    if (value.is_none()) return Indices{};
    const std::optional<View> given = plain_view(value);
    if (!given || !given->is_index() || given->numel() > most) return {};
    if (given->rank != 1 && given->rank != 2) return {};
    Indices indices{*given, 0, {}};
    if (given->dtype != DType::kInt64 || !given->is_contiguous()) {
      if (given->numel() > kFew) return {};
      indices.gather();
    }
    std::optional<py::gil_scoped_release> release;
    if (given->numel() > kFew) release.emplace();
    const auto [lowest, highest] = index_bounds(indices.view, threads);
    if (lowest < 0 || highest == INT64_MAX) return {};
    indices.limit = highest + 1;
    return indices;
  }

  static std::optional<Indices> few(py::handle value, int rank) {
    std::optional<Indices> indices = of(value, kFew, 1);
    if (indices && indices->view && indices->view.rank != rank) indices.reset();
    return indices;
  }

  void gather() {
    const int last = view.rank - 1;
    const int64_t columns = view.shape[last], step = view.stride[last];
    gathered = std::make_unique<int64_t[]>(view.numel());
    for (int64_t row = 0; row * columns < view.numel(); ++row) {
      const auto copy_row = [&](const auto* from) {
        for (int64_t i = 0; i < columns; ++i) gathered[row * columns + i] = from[i * step];
      };
      view.dtype == DType::kInt32 ? copy_row(view.at<int32_t>(row))
                                  : copy_row(view.at<int64_t>(row));
    }
    view.pointer = gathered.get(), view.dtype = DType::kInt64;
    view.stride[0] = columns, view.stride[last] = 1;
  }

  // So that a later change by the caller cannot reach a kernel unchecked.
  NewTensor copy() const {
    const NewTensor own = new_tensor(DType::kInt64, 1, view.shape[0]);
    std::copy_n(view.at<int64_t>(), view.shape[0], own.view.at<int64_t>());
    return own;
  }

  View view;
  int64_t limit = 0;  // The smallest number above them all.
  std::unique_ptr<int64_t[]> gathered;
};

// The check of the general way, in a fraction of torch's time.
inline py::object index_limit(py::handle value, int threads) {
  const std::optional<Indices> indices = Indices::of(value, INT64_MAX, threads);
  return indices ? py::object(py::int_(indices->limit)) : py::none();
}

inline NewTensor all_nodes(int64_t num_nodes) {
  const NewTensor nodes = new_tensor(DType::kInt64, 1, num_nodes);
  std::iota(nodes.view.at<int64_t>(), nodes.view.at<int64_t>(num_nodes), 0);
  return nodes;
}

// Gives the fields of `Hops`, in their order.
inline py::object partition_small_graph(py::handle edge_index, py::handle hop_count,
                                        py::handle node_count, py::handle chosen_nodes,
                                        py::handle node_type, py::handle edge_type) {
  constexpr int64_t kMostNodes = 1 << 16, kMostHops = 32;
  constexpr int64_t kMostSteps = 1 << 20;  // With more, other threads could help.
  const auto num_hops = plain_count(hop_count, kMostHops);
  const auto stated_nodes = plain_count(node_count, kMostNodes);
  if (!num_hops || !(stated_nodes || node_count.is_none())) return py::none();
  const auto ends = Indices::few(edge_index, 2);
  if (!ends || ends->view.shape[0] != 2) return py::none();
  const auto chosen = Indices::few(chosen_nodes, 1);
  const auto node_types = Indices::few(node_type, 1), edge_types = Indices::few(edge_type, 1);
  if (!chosen || !node_types || !edge_types) return py::none();
  const int64_t edges = ends->view.shape[1], needed = std::max(ends->limit, chosen->limit);
  const int64_t nodes =
      stated_nodes.value_or(node_types->view ? node_types->view.shape[0] : needed);
  const int64_t rows = chosen->view ? chosen->view.shape[0] : nodes;
  if (nodes < needed || nodes > kMostNodes || rows > kMostSteps / (edges + nodes + kMostHops) ||
      (node_types->view && node_types->view.shape[0] != nodes) ||
      (edge_types->view && edge_types->view.shape[0] != edges)) {
    return py::none();
  }

  const NewTensor targets = chosen->view ? chosen->copy() : all_nodes(nodes);
  const NewTensor counts = new_tensor(DType::kInt64, 2, rows, *num_hops + 1);
  const NewTensor starts = new_tensor(DType::kInt64, 2, rows, *num_hops + 1);
  NewTensor members, bitmaps, relations{py::none(), {}};
  const auto allocate = [&](std::pair<int64_t, int64_t> sizes) {
    members = new_tensor(DType::kInt32, 1, sizes.first);
    bitmaps = new_tensor(DType::kInt64, 2, sizes.second, ceil_div<int64_t>(nodes, 64));
  };
  const bool is_typed = static_cast<bool>(edge_types->view);
  if (!is_typed && BitMatrixSearch::suits(nodes, edges, rows)) {
    const std::span<const int64_t> ids(targets.view.at<int64_t>(), rows);
    const BitMatrixSearch search(ends->view, nodes, ids, *num_hops);
    allocate(search.count(counts.view, starts.view));
    search.fill({counts.view, starts.view, members.view, bitmaps.view});
  } else {
    const auto search =
        prepare_hops(ends->view, nodes, chosen->view, *num_hops, nodes, 0, is_typed, 1);
    allocate(count_hops(*search, targets.view, counts.view, starts.view, 1));
    fill_hops(*search, members.view, bitmaps.view, 1);
    if (is_typed) {
      int64_t direct = 0;
      for (int64_t row = 0; row < rows && *num_hops; ++row)
        direct += *counts.view.at<int64_t>(row, 1);
      relations = new_tensor(DType::kInt64, 1, direct);
      if (direct) fill_relations(*search, members.view, edge_types->view, relations.view, 1);
    }
  }
  return py::make_tuple(targets.object, counts.object, nodes,
                        node_types->view ? node_types->copy().object : py::none(), relations.object,
                        starts.object, members.object, bitmaps.object, node_types->limit,
                        index_bounds(relations.view, 1).second + 1);
}

}  // namespace hopgt
