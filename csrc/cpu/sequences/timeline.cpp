#include "cpu/sequences/timeline.h"

namespace hopgt {

int64_t Timeline::rank_at(int64_t position) const {
  if (!packed_) return position / length_;
  const int64_t token = reverse_ ? steps_ - 1 - position : position;
  const int64_t sequence = std::upper_bound(packed_, packed_ + sequences_, token) - packed_ - 1;
  return reverse_ ? sequences_ - 1 - sequence : sequence;
}

Chunk Timeline::chunk(Interval positions) const {
  const auto [start, stop] = positions;
  Chunk chunk;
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
  for (int64_t at = start; at < stop;) {
    const int64_t end = std::min(stop, (at / length_ + 1) * length_);
    const int64_t lowest = reverse_ ? end - 1 : at, token = reverse_ ? steps_ - end : at;
    chunk.pieces[chunk.piece_count++] = {token / length_, token % length_,
                                         static_cast<int>(lowest - start),
                                         static_cast<int>(end - at)};
    at = end;
  }
  return chunk;
}

}  // namespace hopgt
