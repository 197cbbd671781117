// Packs the neighbour lists of a radius search into an edge list.
#include <algorithm>

#include "cpu/pages.h"
#include "cpu/parallel.h"
#include "cpu/searches/knn/knn.h"

namespace hopgt::knn {

void join_lists(View neighbors, View starts, View ends, View queries, View points, int threads) {
  constexpr int64_t kRun = 2048;
  prefer_huge_pages<int64_t>(queries), prefer_huge_pages<int64_t>(points);
  parallel_for(ceil_div(ends.shape[0], kRun), threads, [&](int64_t run, int) {
    for (int64_t query = run * kRun; query < std::min(ends.shape[0], (run + 1) * kRun); ++query) {
      const int64_t begin = query ? *ends.at<int64_t>(query - 1) : 0,
                    size = *ends.at<int64_t>(query) - begin;
      std::fill_n(queries.at<int64_t>(begin), size, query);
      std::copy_n(neighbors.at<int64_t>(*starts.at<int64_t>(query)), size,
                  points.at<int64_t>(begin));
    }
  });
}

}  // namespace hopgt::knn
