// The workspace of search_together.cu: a word of target bits for each node, in tiles of 32 nodes.
// It tracks which tiles a hop has touched, so that the others are skipped.
#pragma once

#include "cuda/hop_partition/search.cuh"

namespace hopgt::cuda {

constexpr int kTileThreads = 1024, kTileWarps = kTileThreads / kWarp;

// Where the parts of one block's workspace begin, in words. Those before `tiles` start as zeros.
struct Workspace {
  HOPGT_SHARED explicit Workspace(int64_t num_nodes)
      : num_tiles(ceil_div<int64_t>(num_nodes, kWarp)),
        mark_words(kWarp * ceil_div<int64_t>(num_tiles, 32 * kWarp)) {}

  HOPGT_SHARED int64_t padded_nodes() const { return kWarp * num_tiles; }
  HOPGT_SHARED int64_t next() const { return padded_nodes(); }  // After `seen`.
  HOPGT_SHARED int64_t touched() const { return 2 * padded_nodes(); }
  HOPGT_SHARED int64_t visited() const { return touched() + mark_words; }
  HOPGT_SHARED int64_t tiles() const { return visited() + mark_words; }
  HOPGT_SHARED int64_t frontier() const { return tiles() + 32 * mark_words; }
  HOPGT_SHARED int64_t size() const { return frontier() + 2 * padded_nodes(); }

  int64_t num_tiles, mark_words;
};

// With kSmall, `next` is in shared memory, where a sweep over all tiles costs less than marking
// them.
template <bool kSmall>
class Tiles {
 public:
  __device__ Tiles(const Workspace& layout, uint32_t* words) : layout_(layout), words_(words) {
    zero(seen(), kSmall ? layout.next() : layout.tiles());
    if (kSmall) zero(next(), layout.padded_nodes());
    if (kSmall) share_out(layout.num_tiles);
    __syncthreads();
  }

  __device__ uint32_t* seen() const { return words_; }
  __device__ uint32_t* next() const {
    return kSmall ? dynamic_shared<uint32_t>() : words_ + layout_.next();
  }

  __device__ void reach(int32_t node, uint32_t bits) const {
    const uint32_t before = atomicOr(next() + node, bits);
    const int tile = node / kWarp;
    if (!kSmall && !before) atomicOr(words_ + layout_.touched() + tile / 32, 1u << tile % 32);
  }

  // The block selects the tiles that were reached since the last call.
  __device__ void select_touched() {
    if (!kSmall) select(words_ + layout_.touched(), words_ + layout_.visited());
  }

  // The block zeroes `seen` for the next search.
  __device__ void forget() {
    if (!kSmall) select(words_ + layout_.visited(), nullptr);
    for_each([&](int64_t first) { seen()[first + threadIdx.x % kWarp] = 0; });
  }

  // Calls visit(first node) for this warp's part of the selected tiles. Parts ascend with the warp.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for (int index = begin_; index < end_; ++index) {
      visit(int64_t{kWarp} * (kSmall ? index : words_[layout_.tiles() + index]));
    }
  }

 private:
  static __device__ void zero(uint32_t* words, int64_t count) {
    for (int64_t i = threadIdx.x; i < count / 4; i += kTileThreads) {
      reinterpret_cast<uint4*>(words)[i] = make_uint4(0, 0, 0, 0);
    }
  }

  __device__ void share_out(int64_t count) {
    const int warp = threadIdx.x / kWarp;
    begin_ = count * warp / kTileWarps, end_ = count * (warp + 1) / kTileWarps;
  }

  // Lists the tiles that have a bit in `marks`, and moves those bits to `history`.
  __device__ void select(uint32_t* marks, uint32_t* history) {
    int count = 0;
    for (int first = 0; first < layout_.mark_words; first += kTileThreads) {
      const int word = first + threadIdx.x;
      uint32_t bits = word < layout_.mark_words ? marks[word] : 0;
      if (!__syncthreads_or(bits != 0)) continue;
      if (bits) marks[word] = 0;
      if (bits && history) history[word] |= bits;
      const Prefix<int> marked = block_prefix_sum<kTileThreads>(__popc(bits));
      uint32_t* list = words_ + layout_.tiles() + count + marked.before;
      for (; bits; bits &= bits - 1) *list++ = 32 * word + __ffs(bits) - 1;
      count += marked.total;
    }
    share_out(count);
    __syncthreads();
  }

  const Workspace& layout_;
  uint32_t* words_;
  int begin_ = 0, end_ = 0;
};

}  // namespace hopgt::cuda
