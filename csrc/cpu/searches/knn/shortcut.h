// The usual search in one call, for the bindings. The general way in hopgt/ops/searches/knn.py takes a dozen
// torch calls: many times a tiny search, and a second pass over the points. This words no error. It
// declines with None, and the general way then says what is wrong.
#pragma once

#include "cpu/searches/knn/knn.h"
#include "tensors.h"

namespace hopgt::knn {

inline std::optional<View> features_of(py::handle value) {
  std::optional<View> rows = plain_view(value);
  if (!rows || !rows->is_floating()) return {};
  if (rows->rank == 1) rows->rank = 2, rows->shape[1] = rows->stride[1] = 1;
  if (rows->rank != 2 || rows->shape[0] > kMostRows || rows->shape[1] == 0) return {};
  return rows;
}

inline std::optional<View> batch_of(py::handle value, int64_t rows) {
  if (value.is_none()) return View{};
  const std::optional<View> batch = plain_view(value);
  const bool suits = batch && batch->is_index() && batch->rank == 1 && batch->shape[0] == rows;
  return suits && batch->is_contiguous() ? batch : std::nullopt;
}

// Gives what owns the memory of `rows`. A transform may wrap the copy, which leaves no `rows`.
inline py::object make_columns_adjacent(py::handle tensor, std::optional<View>& rows) {
  if (rows->shape[1] == 1) rows->stride[1] = 1;
  if (rows->stride[1] == 1) return {};
  py::object copy = tensor.attr("contiguous")();
  rows = plain_view(copy);
  return copy;
}

// Takes dense features, one `k`, and sorted batches or none. `edges_fit(count)` asks for memory.
inline py::object shortcut(py::handle x, py::handle y, py::handle k, py::handle batch_x,
                           py::handle batch_y, py::handle batch_size, py::handle by_cosine,
                           bool skip_self, bool flip, py::handle return_distance,
                           py::handle edges_fit, int threads) {
  constexpr int64_t kEdgesThatSurelyFit = 1 << 12;
  const bool cosine = py::bool_(py::reinterpret_borrow<py::object>(by_cosine));
  const bool is_self = y.is(x) && batch_y.is(batch_x);
  std::optional<View> points = features_of(x), queries = is_self ? points : features_of(y);
  if (!points || !queries || points->shape[1] != queries->shape[1]) return py::none();
  const bool is_double = points->dtype == DType::kFloat64;
  // For the cosine, float64 rows must be rescaled.
  if (is_double != (queries->dtype == DType::kFloat64) || (is_double && cosine)) return py::none();
  const auto of_points = batch_of(batch_x, points->shape[0]);
  const auto of_queries = is_self ? of_points : batch_of(batch_y, queries->shape[0]);
  if (!of_points || !of_queries || of_points->dtype != of_queries->dtype) return py::none();
  const auto count = plain_count(k), graphs = plain_count(batch_size);
  if (!count || !(graphs || batch_size.is_none())) return py::none();

  const SortedPlan plan(points->shape[0], queries->shape[0], *of_points, *of_queries,
                        graphs ? *graphs - 1 : INT64_MAX, *count, skip_self);
  const int64_t size = plan.edges();
  if (size == 0 || (size > kEdgesThatSurelyFit && !edges_fit(size).cast<bool>())) return py::none();
  const py::object x_copy = make_columns_adjacent(x, points);
  const py::object y_copy = is_self ? py::object() : make_columns_adjacent(y, queries);
  if (!points || !queries) return py::none();
  const NewTensor edges = new_tensor(DType::kInt64, 2, 2, size);
  const NewTensor distances =
      py::bool_(py::reinterpret_borrow<py::object>(return_distance))
          ? new_tensor(is_double ? DType::kFloat64 : DType::kFloat32, 1, size)
          : NewTensor{};
  const bool is_finite = [&] {
    py::gil_scoped_release release;
    return plan.search(*points, is_self ? View{} : *queries, cosine, flip, edges.view,
                       distances.view, threads);
  }();
  if (!is_finite) return py::none();
  return distances.view ? py::object(py::make_tuple(edges.object, distances.object)) : edges.object;
}

}  // namespace hopgt::knn
