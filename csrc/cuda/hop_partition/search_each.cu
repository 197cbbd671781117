// Breadth-first search from one target by one block, with the nodes that it has seen in a hash
// table in shared memory. The cost depends on what the target reaches, and not on the size of the
// graph.
#include "cuda/hop_partition/search.cuh"
#include "random.h"

namespace hopgt::cuda {
namespace {

constexpr int32_t kEmpty = -1;
// A hop with more edges than this for each node of capacity is left to a wider search.
constexpr int kEdgesPerNode = 8;

// Open addressing. It never fills: it has twice the capacity, which a thread passes at most once.
struct NodeTable {
  int32_t* slots;
  uint32_t size;

  // Whether `node` is new.
  __device__ bool insert(int32_t node) const {
    for (uint32_t slot = __umulhi(node * 0x9E3779B1u, size);; slot = (slot + 1) & (size - 1)) {
      const int32_t before = atomicCAS(slots + slot, kEmpty, node);
      if (before == kEmpty || before == node) return before == kEmpty;
    }
  }
};

// A bitonic network whose comparisons all point one way, so that `size` needs no padding.
template <int kThreads, class Key>
__device__ void sort_by(int32_t* nodes, int size, Key key) {
  for (int half = 1; half < size; half *= 2) {
    for (int apart = half; apart > 0; apart /= 2) {
      for (int pair = threadIdx.x;; pair += kThreads) {
        const int low = 2 * pair - (pair & (apart - 1));
        if (low >= size) break;
        const int high = apart == half ? low ^ (2 * half - 1) : low + apart;
        if (high >= size) continue;
        const int32_t a = nodes[low], b = nodes[high];
        if (key(b) < key(a)) nodes[low] = b, nodes[high] = a;
      }
      __syncthreads();
    }
  }
}

// Counts or writes one set, and may reorder its `nodes`.
template <int kThreads>
__device__ void store_set(const Search& search, int64_t row, int64_t hop, int32_t* nodes,
                          int size) {
  const int count = min(int64_t{size}, search.keep);
  if (search.is_counting()) {
    if (threadIdx.x == 0) search.count(row, hop) = count;
    return;
  }
  if (count < size) {
    const uint32_t stream = random_stream(search.seed, row, 0);
    sort_by<kThreads>(nodes, size,
                      [=](int32_t node) { return random_bits<uint32_t>(stream, node); });
  }
  if (is_bitmap(hop, count, search.num_nodes)) {
    uint32_t* bitmap = search.bitmap(row, hop);
    for (int i = threadIdx.x; i < count; i += kThreads) {
      atomicOr(bitmap + nodes[i] / 32, 1u << nodes[i] % 32);
    }
  } else {
    int32_t* list = search.list(row, hop);
    sort_by<kThreads>(nodes, count, [](int32_t node) { return node; });
    for (int i = threadIdx.x; i < count; i += kThreads) list[i] = nodes[i];
  }
}

// Whether the search fits, which does not depend on the order in which threads run.
template <int kThreads>
__device__ bool search_row(const Search& search, int64_t row, int capacity) {
  const NodeTable seen = {dynamic_shared<int32_t>(), 2u * capacity};
  int32_t* reached = seen.slots + seen.size;  // Hop after hop.
  __shared__ int num_reached;

  for (uint32_t i = threadIdx.x; i < seen.size / 4; i += kThreads) {
    reinterpret_cast<int4*>(seen.slots)[i] = make_int4(kEmpty, kEmpty, kEmpty, kEmpty);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    reached[0] = static_cast<int32_t>(search.targets[row]);
    seen.insert(reached[0]);
    num_reached = 1;
  }
  __syncthreads();

  int begin = 0, end = 1;
  for (int64_t hop = 0; begin < end; ++hop) {
    store_set<kThreads>(search, row, hop, reached + begin, end - begin);
    if (hop == search.num_hops) break;
    bool has_room = true;
    const auto node_at = [&](int64_t index) { return TaggedNode{reached[begin + index], 0}; };
    const auto reach = [&](int32_t source, uint32_t, int64_t) {
      if (has_room && seen.insert(source)) {
        const int position = atomicAdd(&num_reached, 1);
        has_room = position < capacity;
        if (has_room) reached[position] = source;
      }
      return has_room;
    };
    const int max_edges = kEdgesPerNode * capacity;
    if (!for_each_in_edge<kThreads>(search, end - begin, max_edges, node_at, reach)) return false;
    begin = end, end = num_reached;
    if (end > capacity) return false;
  }
  return true;
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    search_rows(Search search, const int64_t* rows, int64_t num_rows, int capacity,
                bool* too_large) {
  for (int64_t index = blockIdx.x; index < num_rows; index += gridDim.x) {
    if (too_large[index]) continue;
    if (!search_row<kThreads>(search, rows[index], capacity) && threadIdx.x == 0) {
      too_large[index] = true;
    }
  }
}

}  // namespace

void search_each(HopSearch search, View rows, int capacity, View too_large, Stream stream) {
  const int threads = capacity <= 1024 ? kWarp : 256;
  launch(threads == kWarp ? search_rows<kWarp> : search_rows<256>, blocks_for(rows.shape[0], 1),
         threads, 3 * capacity * sizeof(int32_t), stream, Search(search), rows.at<int64_t>(),
         rows.shape[0], capacity, too_large.at<bool>());
}

}  // namespace hopgt::cuda
