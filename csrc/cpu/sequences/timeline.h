// The steps of all sequences of a [b, d, L] tensor, end to end, in the order of the scan. Kernels
// walk it a chunk at a time, so they need not know of rows, packing or direction.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/sequences/tile.h"

namespace hopgt {

constexpr int kChunk = 32;

// The steps [begin, end) of a chunk that belong to one sequence.
struct Run {
  int64_t sequence;
  int begin, end;
  bool opens, closes;  // Whether the sequence's first or last step is among them.
};

// Steps of a chunk that lie in one row. The one at the lowest `time` is the chunk's `step`.
struct Piece {
  int64_t row, time;
  int step, length;
};

struct Chunk {
  int64_t start;
  int steps, direction, run_count, piece_count;
  Run runs[kChunk];
  Piece pieces[kChunk];

  // `tensor` is [b, ..., lanes, L], and `offset` covers the dimensions in between.
  template <class V>
  void load(const View& tensor, Channels lanes, V* tile, int64_t step = 1,
            int64_t offset = 0) const {
    for (const Piece* piece = pieces; piece < pieces + piece_count; ++piece) {
      load_tile(tensor, window(tensor, *piece, lanes, offset), tile + piece->step * step,
                direction * step);
    }
  }

  template <class V>
  void store(const View& tensor, Channels lanes, const V* tile, int64_t step = 1,
             int64_t offset = 0) const {
    for (const Piece* piece = pieces; piece < pieces + piece_count; ++piece) {
      store_tile(tensor, window(tensor, *piece, lanes, offset), tile + piece->step * step,
                 direction * step);
    }
  }

 private:
  static Window window(const View& tensor, const Piece& piece, Channels lanes, int64_t offset) {
    const int64_t of_lane = tensor.stride[tensor.rank - 2],
                  of_time = tensor.stride[tensor.rank - 1];
    return {offset + piece.row * tensor.stride[0] + lanes.first * of_lane + piece.time * of_time,
            of_time, of_lane, piece.length, lanes.lanes};
  }
};

struct Interval {
  int64_t begin, end;
};

class Timeline {
 public:
  // `cu_seqlens` is None or contiguous int64.
  Timeline(const View& tensor, const View& cu_seqlens, bool reverse)
      : length_(tensor.shape[2]),
        steps_(tensor.shape[0] * length_),
        sequences_(cu_seqlens ? cu_seqlens.shape[0] - 1 : tensor.shape[0]),
        packed_(cu_seqlens ? cu_seqlens.at<int64_t>() : nullptr),
        reverse_(reverse) {}

  int64_t steps() const { return steps_; }

  // The positions of the sequence that holds `position`.
  Interval sequence_at(int64_t position) const {
    const int64_t rank = rank_at(position);
    return {boundary(rank), boundary(rank + 1)};
  }

  // `positions` spans at most kChunk steps.
  Chunk chunk(Interval positions) const;

 private:
  // Where the sequence that is scanned `rank`-th starts.
  int64_t boundary(int64_t rank) const {
    const int64_t index = reverse_ ? sequences_ - rank : rank;
    const int64_t token = packed_ ? packed_[index] : index * length_;
    return reverse_ ? steps_ - token : token;
  }

  int64_t rank_at(int64_t position) const;

  int64_t length_, steps_, sequences_;
  const int64_t* packed_;
  bool reverse_;
};

// Calls `body` with the chunks of `positions`. They are cut at the multiples of kChunk.
template <class Body>
void for_each_chunk(const Timeline& timeline, Interval positions, bool last_first, Body body) {
  const int64_t low = positions.begin / kChunk, high = ceil_div<int64_t>(positions.end, kChunk);
  for (int64_t i = low; i < high; ++i) {
    if (i % 16 == 0) check_interrupt();
    const int64_t start = (last_first ? low + high - 1 - i : i) * kChunk;
    [[maybe_unused]] const simd::FlushSubnormals flush;
    body(timeline.chunk(
        {std::max(start, positions.begin), std::min(start + kChunk, positions.end)}));
  }
}

}  // namespace hopgt
