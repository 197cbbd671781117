// Groups the edges by destination before a search, and labels hop 1 with their types after it.
#include "cuda/hop_partition/search.cuh"

namespace hopgt::cuda {
namespace {

constexpr int kThreads = 256;

using Counter = unsigned long long;  // CUDA's atomics know no int64_t.

template <class Visit>
__device__ void for_each_edge(const View& edge_index, Visit visit) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t edge = int64_t{blockIdx.x} * kThreads + threadIdx.x; edge < edge_index.shape[1];
       edge += step) {
    visit(edge, *edge_index.at<int64_t>(1, edge));
  }
}

__global__ void count_edges(View edge_index, Counter* degrees) {
  for_each_edge(edge_index, [&](int64_t, int64_t node) { atomicAdd(degrees + node, Counter{1}); });
}

__global__ void place_edges(View edge_index, Counter* ends, int32_t* sources, int64_t* edge_ids) {
  for_each_edge(edge_index, [&](int64_t edge, int64_t node) {
    const Counter position = atomicAdd(ends + node, ~Counter{0}) - 1;
    sources[position] = static_cast<int32_t>(*edge_index.at<int64_t>(0, edge));
    if (edge_ids) edge_ids[position] = edge;
  });
}

__global__ void lower_relations(Search search, int64_t num_rows, const int64_t* edge_ids,
                                View edge_type, const int64_t* offsets, long long* relations) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < num_rows; first += step) {
    const auto target_at = [&](int64_t index) {
      return TaggedNode{static_cast<int32_t>(search.targets[first + index]),
                        static_cast<uint32_t>(index)};
    };
    const auto lower = [&](int32_t source, uint32_t index, int64_t edge) {
      const int64_t row = first + index, count = search.count(row, 1);
      const int32_t* members = search.list(row, 1);
      int64_t low = 0;
      for (int64_t high = count; low < high;) {
        const int64_t middle = (low + high) / 2;
        if (members[middle] < source) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      if (low < count && members[low] == source) {
        atomicMin(relations + offsets[row] + low, *edge_type.at<long long>(edge_ids[edge]));
      }
      return true;
    };
    const int64_t size = min(int64_t{kThreads}, num_rows - first);
    for_each_in_edge<kThreads>(search, size, INT64_MAX, target_at, lower);
  }
}

}  // namespace

void count_in_edges(View edge_index, View degrees, Stream stream) {
  launch(count_edges, blocks_for(edge_index.shape[1], kThreads), kThreads, 0, stream, edge_index,
         degrees.at<Counter>());
}

void place_in_edges(View edge_index, InEdges graph, Stream stream) {
  launch(place_edges, blocks_for(edge_index.shape[1], kThreads), kThreads, 0, stream, edge_index,
         graph.starts.at<Counter>(), graph.sources.at<int32_t>(), graph.edge_ids.at<int64_t>());
}

void fill_relations(HopSearch search, View edge_type, View offsets, View relations, Stream stream) {
  const int64_t num_rows = search.targets.shape[0];
  launch(lower_relations, blocks_for(num_rows, kThreads), kThreads, 0, stream, Search(search),
         num_rows, search.graph.edge_ids.at<int64_t>(), edge_type, offsets.at<int64_t>(),
         relations.at<long long>());
}

}  // namespace hopgt::cuda
