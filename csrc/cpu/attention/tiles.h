// Turns lists and bitmaps into tiles of pairs, the one form that the arithmetic reads.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "cpu/attention/plan.h"

namespace hopgt {

constexpr int kGroup = 4;

// Members of one set that share a node type. They start at a multiple of kGroup in the tile, and
// the last is repeated up to the next multiple.
struct Segment {
  int64_t set, row, type_pair;
  int begin, count;

  int end() const { return begin + count; }
  int padded_end() const { return begin + ceil_div(count, kGroup) * kGroup; }
};

struct Tile {
  static constexpr int kFull = 1024;
  // Past kFull there is room for one more stripe, and for a vector that overhangs it.
  static constexpr int kCapacity = kFull + (1 << kMaxStripeShift) + 32;

  std::span<const Segment> segments() const { return {segment, segment + num_segments}; }

  bool has_edges = false;  // Whether it holds direct sets, and so fills the last three arrays.
  int size = 0, num_segments = 0;
  Segment segment[kFull / kGroup];
  alignas(64) int32_t member[kCapacity];
  alignas(64) uint32_t dropout_id[kCapacity];
  int64_t edge[kCapacity];  // The position in the labels.
  int64_t edge_row[kCapacity];
};

constexpr int kAnyOwner = -1;

// Visits the pairs of one part of the plan whose members belong to `owner`.
void for_each_tile(const Attention& problem, const Plan& plan, int part, int owner,
                   const std::function<void(const Tile&)>& visit);

}  // namespace hopgt
