// How the pairs of one call are divided into parts, one for each thread. Rows are the targets, and
// columns are the member nodes.
#pragma once

#include <utility>
#include <vector>

#include "cpu/sets/reduce_sets.h"

namespace hopgt {

constexpr int kAnyOwner = -1;

struct Plan {
  // A place in the sets, taken in order: after `offset` members of `set`.
  struct Cut {
    int64_t set, offset;
  };

  // The pairs of one part, or with kColumns those of them whose members it owns.
  struct Span {
    Cut from, to;
  };

  // What a part owns. For the rest it adds to a copy, or waits for its turn.
  enum class Split {
    kRows,           // In backward, the parts take turns with each stripe of columns.
    kRowsAndCopies,  // Each part but the first has copies of dk and dv.
    kColumns,        // Each part but the first has copies of z and dq.
  };

  // Throws if the sets or labels point outside their tensors.
  Plan(const SetProblem& problem, int threads);

  // For backward: turns kRows into kRowsAndCopies where those are small enough.
  void choose_copies(const SetProblem& problem, int threads);

  bool may_join_blocks(int64_t row) const { return !block_rows.empty() && block_rows[row]; }

  // Whether a list of hop 1 has enough members to be treated as a bitmap. Edges may repeat.
  bool is_long_list(int64_t count) const { return sets_per_row > 1 && count > num_nodes / 16; }

  int parts() const { return static_cast<int>(spans.size()); }

  // Columns are dealt out in stripes, by a low-discrepancy sequence that evens out any node order.
  int owner(int64_t node) const {
    const uint32_t stripe = static_cast<uint32_t>(node >> stripe_shift);
    return static_cast<int>(uint64_t{stripe * 0x9E3779B1u} * parts() >> 32);
  }

  // The owner of the columns that a part takes, except in backward with kRows, where it rotates.
  int fixed_owner(int part) const { return split == Split::kColumns ? part : kAnyOwner; }

  int64_t num_nodes, sets_per_row, direct_set;
  bool in_order;  // As edges are: lists that follow one another, and reach the tiles in that order.
  Split split = Split::kRows;
  std::vector<Span> spans;  // One for each part; a hub may reach into several.
  std::vector<std::pair<int64_t, int64_t>> member_ranges;  // With kRowsAndCopies, of each part.
  int stripe_shift = 6;  // A stripe is also the block of columns that a bitmap tile covers.
  bool types_ascending = true;
  bool suits_blocks;
  std::vector<uint8_t> block_rows;  // Whether each row may join blocks; empty if none may.
};

constexpr int kMaxStripeShift = 11;

}  // namespace hopgt
