// Lays the time steps of all sequences of a [b, d, L] tensor end to end, in scan order. Kernels
// read a chunk of steps at a time, so they need not handle rows, `cu_seqlens` or `reverse`.
#pragma once

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/scans/sequences/tile.h"

namespace hopgt {

constexpr int kChunk = 32;  // hopgt/ops/scans/selective_scan.py sizes the checkpoints by it.

// The steps [begin, end) of a chunk that belong to one sequence.
struct Run {
  int64_t sequence;
  int begin, end;
  bool opens, closes;  // Whether the sequence's first or last step is among them.
};

// The same `length` steps of some rows. The first in memory is the chunk's `step`.
struct Piece {
  int64_t row, time;
  int step, length, rows;
};

struct Chunk {
  int64_t start;
  int steps, direction, run_count, piece_count;
  Run runs[kChunk];
  Piece pieces[3];  // In memory order: the end of a row, whole rows, the start of a row.

  // Calls body(window, its first step). `tensor` is [b, ..., lanes, L], and `offset` covers the
  // dimensions in between.
  template <class Body>
  HOPGT_INLINE void for_each_window(const View& tensor, Channels lanes, int64_t offset,
                                    Body body) const {
    const int last = tensor.rank - 1;
    const int64_t of_row = tensor.stride[0], of_lane = tensor.stride[last - 1],
                  of_time = tensor.stride[last];
    const auto visit = [&](const Piece& piece, int length, int rows) {
      const int64_t first = piece.row * of_row + lanes.first * of_lane + piece.time * of_time;
      body(Window{offset + first, of_time, of_lane, length, lanes.lanes, rows, of_row}, piece.step);
    };
    if (of_row == tensor.shape[last] * of_time) {  // Each row goes on where the last one ends.
      return visit(pieces[0], steps, 1);
    }
    for (int i = 0; i < piece_count; ++i) visit(pieces[i], pieces[i].length, pieces[i].rows);
  }

  template <class V>
  void load(const View& tensor, Channels lanes, V* tile, int64_t step = 1,
            int64_t offset = 0) const {
    for_each_window(tensor, lanes, offset, [&](const Window& window, int first) {
      load_tile(tensor, window, tile + first * step, direction * step);
    });
  }

  template <class V>
  void store(const View& tensor, Channels lanes, const V* tile, int64_t offset = 0) const {
    for_each_window(tensor, lanes, offset, [&](const Window& window, int first) {
      store_tile(tensor, window, tile + first, direction);
    });
  }
};

struct Interval {
  int64_t begin, end;
};

class PackedSequences {
 public:
  // `cu_seqlens` is None or contiguous int64.
  PackedSequences(const View& tensor, const View& cu_seqlens, bool reverse)
      : length_(tensor.shape[2]),
        steps_(tensor.shape[0] * length_),
        sequences_(cu_seqlens ? cu_seqlens.shape[0] - 1 : tensor.shape[0]),
        cu_seqlens_(cu_seqlens ? cu_seqlens.at<int64_t>() : nullptr),
        reverse_(reverse),
        period_(cu_seqlens_ || length_ > kChunk ? kChunk : kChunk / length_ * length_) {}

  int64_t steps() const { return steps_; }

  // Chunks are cut at its multiples. It is kChunk, or less so that short rows stay whole.
  int64_t period() const { return period_; }

  // The positions of the sequence that holds `position`.
  Interval sequence_at(int64_t position) const {
    const int64_t rank = rank_at(position);
    return {boundary(rank), boundary(rank + 1)};
  }

  // `positions` spans at most kChunk steps.
  void describe(Interval positions, Chunk& chunk) const;

 private:
  // Where the sequence that is scanned `rank`-th starts.
  int64_t boundary(int64_t rank) const {
    const int64_t index = reverse_ ? sequences_ - rank : rank;
    const int64_t token = cu_seqlens_ ? cu_seqlens_[index] : index * length_;
    return reverse_ ? steps_ - token : token;
  }

  int64_t rank_at(int64_t position) const;

  int64_t length_, steps_, sequences_;
  const int64_t* cu_seqlens_;
  bool reverse_;
  int64_t period_;
};

// Calls body(chunk, the one after it) for the chunks of `positions`. The last is paired with
// itself.
template <class Body>
void for_each_chunk(const PackedSequences& packed, Interval positions, bool last_first, Body body) {
  const int64_t period = packed.period();
  const int64_t low = positions.begin / period,
                count = ceil_div<int64_t>(positions.end, period) - low;
  Chunk chunks[2];
  for (int64_t i = 0; i <= count; ++i) {
    const int64_t index = std::min(i, count - 1),
                  start = (low + (last_first ? count - 1 - index : index)) * period;
    packed.describe({std::max(start, positions.begin), std::min(start + period, positions.end)},
                    chunks[i % 2]);
    if (i % 16 == 0) check_interrupt();
    [[maybe_unused]] const simd::FlushSubnormals flush;
    if (i > 0) body(chunks[1 - i % 2], chunks[i % 2]);
  }
}

}  // namespace hopgt
