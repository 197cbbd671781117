// Multi-source breadth-first search, with a bit per target (Then et al., VLDB 2014). A block takes
// up to 32 targets through all their hops, so a search is one launch however deep it goes.
//
// A word of `next` first belongs to a node, with a bit per target. Once a hop is settled each tile
// is transposed: the word then belongs to the target of its lane, with a bit per node of the tile.
#include "cuda/hop_partition/tiles.cuh"
#include "random.h"

namespace hopgt::cuda {
namespace {

__device__ int lane() { return threadIdx.x % kWarp; }

// Transposes the 32 x 32 bit matrix that has a row in each lane, by swapping off-diagonal blocks.
__device__ uint32_t transpose_bits(uint32_t row) {
  uint32_t low = 0x0000FFFF;
#pragma unroll
  for (int apart = 16; apart > 0; apart /= 2, low ^= low << apart) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, row, apart);
    row = lane() & apart ? (row & ~low) | (other >> apart & low)
                         : (row & low) | (other & low) << apart;
  }
  return row;
}

template <class Visit>
__device__ void for_each_node(int64_t first, uint32_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(static_cast<int32_t>(first + (__ffs(bits) - 1)));
}

// Sums over the threads that have this one's lane, and so its target.
__device__ Prefix<int> sum_across_warps(int value) {
  __shared__ int values[kTileWarps][kWarp];
  const int own = threadIdx.x / kWarp;
  values[own][lane()] = value;
  __syncthreads();
  Prefix<int> sum = {0, 0};
  for (int warp = 0; warp < kTileWarps; ++warp) {
    if (warp == own) sum.before = sum.total;
    sum.total += values[warp][lane()];
  }
  __syncthreads();
  return sum;
}

// Drops the targets that reached a node earlier, appends what is left to `frontier` if there is
// one, and transposes. Returns this thread's number of members.
template <bool kSmall>
__device__ int settle(const Tiles<kSmall>& tiles, TaggedNode* frontier, int* frontier_size) {
  int members = 0;
  tiles.for_each([&](int64_t first) {
    const int64_t node = first + lane();
    uint32_t fresh = tiles.next()[node];
    if (fresh) {
      const uint32_t before = tiles.seen()[node];
      fresh &= ~before;
      tiles.seen()[node] = before | fresh;
    }
    if (const uint32_t lanes = __ballot_sync(kAllLanes, fresh != 0)) {
      if (frontier) {
        int position = lane() == 0 ? atomicAdd(frontier_size, __popc(lanes)) : 0;
        position = __shfl_sync(kAllLanes, position, 0) + __popc(lanes & ((1u << lane()) - 1));
        if (fresh) frontier[position] = {static_cast<int32_t>(node), fresh};
      }
      fresh = transpose_bits(fresh);
    }
    tiles.next()[node] = fresh;
    members += __popc(fresh);
  });
  return members;
}

// The highest random bits among the `keep` lowest of this lane's set of `size`: a radix selection.
template <bool kSmall>
__device__ uint32_t sample_threshold(const Tiles<kSmall>& tiles, uint32_t stream, int size,
                                     int keep) {
  constexpr int kDigitBits = 6, kDigits = 1 << kDigitBits;
  __shared__ int histogram[kDigits][kWarp];
  uint32_t lowest = 0, highest = UINT32_MAX;
  bool undecided = size > keep;
  for (int shift = 32 - kDigitBits; __syncthreads_or(undecided);
       shift = max(shift - kDigitBits, 0)) {
    for (int digit = threadIdx.x / kWarp; digit < kDigits; digit += kTileWarps) {
      histogram[digit][lane()] = 0;
    }
    __syncthreads();
    if (undecided) {
      tiles.for_each([&](int64_t first) {
        for_each_node(first, tiles.next()[first + lane()], [&](int32_t node) {
          const uint32_t bits = random_bits<uint32_t>(stream, node);
          if (bits < lowest || bits > highest) return;
          atomicAdd(&histogram[(bits - lowest) >> shift][lane()], 1);
        });
      });
    }
    __syncthreads();
    if (undecided) {
      uint32_t digit = 0;
      while (histogram[digit][lane()] < keep) keep -= histogram[digit++][lane()];
      lowest += digit << shift;
      highest = lowest + ((1u << shift) - 1);
      undecided = histogram[digit][lane()] > keep;
    }
  }
  return highest;
}

// Cuts each set to its sample. Returns this thread's number of members.
template <bool kSmall>
__device__ int sample(const Search& search, const Tiles<kSmall>& tiles, int64_t row, int size) {
  const uint32_t stream = random_stream(search.seed, row, 0);
  const uint32_t highest = sample_threshold(tiles, stream, size, search.keep);
  int members = 0;
  tiles.for_each([&](int64_t first) {
    uint32_t kept = 0;
    for_each_node(first, tiles.next()[first + lane()], [&](int32_t node) {
      if (random_bits<uint32_t>(stream, node) <= highest) kept |= 1u << node % kWarp;
    });
    tiles.next()[first + lane()] = kept;
    members += __popc(kept);
  });
  return members;
}

// Counts or writes the settled hop of each lane's `row`, and zeroes `next`.
template <bool kSmall>
__device__ void store_sets(const Search& search, const Tiles<kSmall>& tiles, int64_t row,
                           int64_t hop, Prefix<int> members) {
  int32_t* list = nullptr;
  uint32_t* bitmap = nullptr;
  if (search.is_counting()) {
    if (threadIdx.x < kWarp && members.total) {
      search.count(row, hop) = min(int64_t{members.total}, search.keep);
    }
  } else {
    if (__any_sync(kAllLanes, members.total > search.keep)) {
      members = sum_across_warps(sample(search, tiles, row, members.total));
    }
    if (is_bitmap(hop, members.total, search.num_nodes)) {
      bitmap = search.bitmap(row, hop);
    } else if (members.total) {
      list = search.list(row, hop) + members.before;
    }
  }
  tiles.for_each([&](int64_t first) {
    const uint32_t bits = tiles.next()[first + lane()];
    if (!bits) return;
    tiles.next()[first + lane()] = 0;
    if (bitmap) bitmap[first / kWarp] = bits;
    if (list) for_each_node(first, bits, [&](int32_t node) { *list++ = node; });
  });
}

template <bool kSmall>
__global__ void __launch_bounds__(kTileThreads)
    search_batches(Search search, const int64_t* rows, int64_t num_rows, int batch_rows,
                   const __grid_constant__ Workspace layout, uint32_t* workspace) {
  __shared__ int frontier_size;
  workspace += blockIdx.x * layout.size();
  Tiles<kSmall> tiles(layout, workspace);
  TaggedNode* frontier = reinterpret_cast<TaggedNode*>(workspace + layout.frontier());
  const auto node_at = [&](int64_t index) { return frontier[index]; };
  const auto reach = [&](int32_t source, uint32_t bits, int64_t) {
    tiles.reach(source, bits);
    return true;
  };

  for (int64_t first = blockIdx.x * batch_rows; first < num_rows; first += gridDim.x * batch_rows) {
    const bool has_row = lane() < batch_rows && first + lane() < num_rows;
    const int64_t row = has_row ? rows[first + lane()] : 0;
    if (has_row && threadIdx.x < kWarp) tiles.reach(search.targets[row], 1u << lane());
    for (int64_t hop = 0, size = 1; size > 0; ++hop) {
      if (threadIdx.x == 0) frontier_size = 0;
      __syncthreads();
      tiles.select_touched();
      const Prefix<int> members = sum_across_warps(
          settle(tiles, hop < search.num_hops ? frontier : nullptr, &frontier_size));
      size = frontier_size;
      store_sets(search, tiles, row, hop, members);
      __syncthreads();
      for_each_in_edge<kTileThreads>(search, size, INT64_MAX, node_at, reach);
    }
    tiles.forget();
  }
}

}  // namespace

int64_t workspace_words(int64_t num_nodes) { return Workspace(num_nodes).size(); }

void search_together(HopSearch search, View rows, View workspace, Stream stream) {
  const Workspace layout(search.graph.num_rows());
  const int64_t num_rows = rows.shape[0], blocks = workspace.shape[0];
  // Narrower batches keep every block busy, and end the last round of batches together.
  const int batch_rows = ceil_div(num_rows, blocks * ceil_div(num_rows, blocks * kWarp));
  const int64_t next_bytes = layout.padded_nodes() * sizeof(uint32_t);
  const bool small = next_bytes <= dynamic_shared_limit(search_batches<true>);
  launch(small ? search_batches<true> : search_batches<false>,
         std::min<int64_t>(blocks, blocks_for(num_rows, batch_rows)), kTileThreads,
         small ? next_bytes : 0, stream, Search(search), rows.at<int64_t>(), num_rows, batch_rows,
         layout, workspace.at<uint32_t>());
}

}  // namespace hopgt::cuda
