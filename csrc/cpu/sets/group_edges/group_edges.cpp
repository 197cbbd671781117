#include "cpu/sets/group_edges/group_edges.h"

#include <algorithm>
#include <utility>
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
  // The last part's are the rows' ends in `starts`, which is where they finish.
  std::vector<int64_t> cursors((parts - 1) * rows);
  std::fill_n(starts, rows + 1, 0);
  const auto cursors_of = [&](int64_t part) {
    return part + 1 < parts ? cursors.data() + part * rows : starts + 1;
  };
  const auto for_each_edge = [&](auto visit) {
    parallel_for(parts, threads, [&](int64_t part, int) {
      int64_t* cursor = cursors_of(part);
      const int64_t end = edges * (part + 1) / parts;
      for (int64_t edge = edges * part / parts; edge < end; ++edge) {
        visit(edge, cursor[destination[edge * step]]++);
      }
    });
  };

  for_each_edge([](int64_t, int64_t) {});
  int64_t total = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t part = 0; part + 1 < parts; ++part) {
      total += std::exchange(cursors[part * rows + row], total);
    }
    total += std::exchange(starts[row + 1], total);
  }
  for_each_edge([=](int64_t edge, int64_t position) {
    sources[position] = static_cast<int32_t>(source[edge * step]);
    if (edge_ids) edge_ids[position] = edge;
  });
}

}  // namespace hopgt
