#include "cpu/scans/sequences/packed_sequences.h"

namespace hopgt {

int64_t PackedSequences::rank_at(int64_t position) const {
  if (!cu_seqlens_) return position / length_;
  const int64_t token = reverse_ ? steps_ - 1 - position : position;
  const int64_t sequence =
      std::upper_bound(cu_seqlens_, cu_seqlens_ + sequences_, token) - cu_seqlens_ - 1;
  return reverse_ ? sequences_ - 1 - sequence : sequence;
}

void PackedSequences::describe(Interval positions, Chunk& chunk) const {
  const auto [start, stop] = positions;
  chunk.start = start;
  chunk.steps = stop - start;
  chunk.direction = reverse_ ? -1 : 1;
  chunk.run_count = chunk.piece_count = 0;
  for (int64_t rank = rank_at(start), at = start; at < stop; ++rank) {
    const int64_t end = std::min(stop, boundary(rank + 1));
    if (end == at) continue;
    chunk.runs[chunk.run_count++] = {reverse_ ? sequences_ - 1 - rank : rank,
                                     static_cast<int>(at - start), static_cast<int>(end - start),
                                     at == boundary(rank), end == boundary(rank + 1)};
    at = end;
  }
  const int64_t first_token = reverse_ ? steps_ - stop : start;
  for (int done = 0; done < chunk.steps;) {
    const int64_t row = (first_token + done) / length_, time = (first_token + done) % length_;
    const int left = chunk.steps - done, length = std::min<int64_t>(left, length_ - time);
    const int rows = length == length_ ? left / length : 1;
    chunk.pieces[chunk.piece_count++] = {row, time, reverse_ ? left - 1 : done, length, rows};
    done += rows * length;
  }
}

}  // namespace hopgt
