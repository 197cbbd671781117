#include "cpu/group_edges/group_edges.h"

#include <algorithm>
#include <vector>

#include "cpu/parallel.h"

namespace hopgt {

void group_edges(View edge_index, InEdges grouped, int threads) {
  const int64_t rows = grouped.num_rows(), edges = edge_index.shape[1];
  const int64_t step = edge_index.stride[1];
  const int64_t *source = edge_index.at<int64_t>(0), *destination = edge_index.at<int64_t>(1);
  int64_t *starts = grouped.starts.at<int64_t>(), *edge_ids = grouped.edge_ids.at<int64_t>();
  int32_t* sources = grouped.sources.at<int32_t>();

  // Each part has a cursor per row, so parts pay off only while they have more edges than rows.
  const int64_t parts = std::clamp<int64_t>(edges / (rows + 16384), 1, threads);
  std::vector<int64_t> cursors(parts * rows);
  const auto for_each_edge = [&](auto visit) {
    parallel_for(parts, threads, [&](int64_t part, int) {
      int64_t* cursor = cursors.data() + part * rows;
      const int64_t end = edges * (part + 1) / parts;
      for (int64_t edge = edges * part / parts; edge < end; ++edge) {
        visit(edge, cursor[destination[edge * step]]++);
      }
    });
  };

  for_each_edge([](int64_t, int64_t) {});
  int64_t total = 0;
  for (int64_t row = 0; row < rows; ++row) {
    starts[row] = total;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t count = cursors[part * rows + row];
      cursors[part * rows + row] = total;
      total += count;
    }
  }
  starts[rows] = total;
  for_each_edge([=](int64_t edge, int64_t position) {
    sources[position] = static_cast<int32_t>(source[edge * step]);
    if (edge_ids) edge_ids[position] = edge;
  });
}

}  // namespace hopgt
