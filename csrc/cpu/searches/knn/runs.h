// A parallel loop over the contiguous runs of a matrix.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"
#include "view.h"

namespace hopgt::knn {

// Calls visit(values, first, size) on runs that cover a matrix with adjacent columns, from several
// threads if it is large. `first` counts the elements before the run.
template <class Stored>
void for_each_run(const View& rows, int threads, auto visit) {
  const int64_t count = rows.shape[0], width = rows.shape[1];
  const int64_t task_rows = ceil_div<int64_t>(1 << 16, width);
  const auto run = [&](int64_t task, int) {
    const int64_t begin = task * task_rows, end = std::min(count, begin + task_rows);
    const int64_t step = rows.stride[0] == width ? end - begin : 1;
    for (int64_t row = begin; row < end; row += step) {
      visit(rows.at<Stored>(row), row * width, step * width);
    }
  };
  parallel_for(ceil_div(count, task_rows), threads, run);
}

}  // namespace hopgt::knn
