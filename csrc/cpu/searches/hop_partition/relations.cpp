// Finds the edge type of each member of hop 1.
#include <algorithm>
#include <limits>
#include <numeric>

#include "cpu/searches/hop_partition/hop_partition.h"
#include "cpu/parallel.h"

namespace hopgt {

void fill_relations(const HopSearch& search, View members, View edge_type, View relations,
                    int threads) {
  const InEdges graph = search.graph.edges();
  const Sets sets{search.counts, search.starts, members, {}};
  constexpr int64_t kTaskRows = 1024;
  const int64_t rows = search.targets.shape[0];
  std::vector<int64_t> task_starts(ceil_div(rows, kTaskRows) + 1);
  for (int64_t row = 0; row < rows; ++row) {
    task_starts[row / kTaskRows + 1] += *sets.counts.at<int64_t>(row, 1);
  }
  std::partial_sum(task_starts.begin(), task_starts.end(), task_starts.begin());
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task, int) {
    int64_t* smallest = relations.at<int64_t>(task_starts[task]);
    for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      const int64_t count = *sets.counts.at<int64_t>(row, 1);
      const int32_t* direct = sets.members.at<int32_t>(*sets.starts.at<int64_t>(row, 1));
      const int64_t* edges = graph.starts.at<int64_t>(*search.targets.at<int64_t>(row));
      std::fill_n(smallest, count, std::numeric_limits<int64_t>::max());
      for (int64_t edge = edges[0]; edge < edges[1]; ++edge) {
        const int32_t source = *graph.sources.at<int32_t>(edge);
        const int64_t index = std::lower_bound(direct, direct + count, source) - direct;
        if (index == count || direct[index] != source) continue;
        const int64_t type = *edge_type.at<int64_t>(*graph.edge_ids.at<int64_t>(edge));
        smallest[index] = std::min(smallest[index], type);
      }
      smallest += count;
    }
  });
}

}  // namespace hopgt
