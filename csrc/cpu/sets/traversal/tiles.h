// Turns the sets' lists and bitmaps into the two units of work. A tile is a list of pairs. A block
// is 64 consecutive nodes, with the many sets that contain them.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "cpu/sets/traversal/plan.h"

namespace hopgt {

constexpr int kGroup = 4;
constexpr int kPadding = -1;

// Members of one set that share a node type. They start at a multiple of kGroup in the tile, and
// kPadding follows them up to the next multiple.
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

  // The segment whose rows to prefetch.
  const Segment& ahead(const Segment& of) const {
    return segment[std::min<int64_t>(&of - segment + 3, num_segments - 1)];
  }

  bool has_edges = false;  // Whether it holds direct sets, and so fills the last three arrays.
  bool scattered = true;   // Whether its members are too far apart to stay in the L1 cache.
  int size = 0, num_segments = 0;
  Segment segment[kFull / kGroup];
  alignas(64) int32_t member[kCapacity];
  alignas(64) uint32_t dropout_id[kCapacity];
  int64_t edge[kCapacity];  // Its number, by which its labels and features go.
  int64_t edge_row[kCapacity];
};

struct BlockRow {
  int64_t set, row, type_pair;
  uint64_t members;
};

// 64 consecutive nodes of one type, and sets that hold some of them.
struct Block {
  static constexpr int kColumns = 64, kMostRows = 512;
  static constexpr int kFullStep = 4;  // Full rows come in multiples of this.

  int64_t first_column, next_column;  // Of this block, and probably of the next.
  // Full rows compute all their columns, and thin ones their members only.
  std::span<const BlockRow> full, thin;
  int64_t last_set;  // The highest among the rows.
};

struct Visitor {
  std::function<void(const Tile&)> tile;
  std::function<bool(const Block&)> block;  // On false, the block's pairs come as tiles.
};

// Visits the pairs of one part of the plan whose members belong to `owner`.
void visit_pairs(const SetProblem& problem, const Plan& plan, int part, int owner,
                 const Visitor& visit);

// The same, with the two kernels that add to `result`. Only float32 has blocks, and only a
// reduction whose `BlockKernel` is not void.
template <class T, class TileKernel, class BlockKernel>
void visit_pairs(const SetProblem& problem, const Plan& plan, int part, int owner, auto& result) {
  const auto tiles = std::make_unique<TileKernel>(problem, result);
  Visitor visit{[&](const Tile& tile) { tiles->add(tile); }, {}};
  if constexpr (std::is_same_v<T, float> && !std::is_void_v<BlockKernel>) {
    visit.block = [&, blocks = std::shared_ptr<BlockKernel>()](const Block& block) mutable {
      if (!blocks) blocks = std::make_shared<BlockKernel>(problem, result);
      return blocks->add(block);
    };
  }
  visit_pairs(problem, plan, part, owner, visit);
}

}  // namespace hopgt
