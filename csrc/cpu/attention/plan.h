// How the pairs of one call are divided among threads.
#pragma once

#include <vector>

#include "cpu/attention/attention.h"

namespace hopgt {

struct Plan {
  // A place in the sets, taken in order: after `offset` members of `set`.
  struct Cut {
    int64_t set, offset;
  };

  // Throws if the sets or labels point outside their tensors.
  Plan(const Attention& problem, int threads);

  // Rows with inf or NaN in their part of a [T, S, H, Dv] would pass it on to non-members.
  void keep_out_of_blocks(const View& by_set);

  int parts() const { return static_cast<int>(cuts.size()) - 1; }

  // Columns are dealt out in stripes, by a low-discrepancy sequence that evens out any node order.
  int owner(int64_t node) const {
    const uint32_t stripe = static_cast<uint32_t>(node >> stripe_shift);
    return static_cast<int>(uint64_t{stripe * 0x9E3779B1u} * parts() >> 32);
  }

  int64_t num_nodes, sets_per_row, direct_set;
  std::vector<Cut> cuts;  // Part p runs from cuts[p] to cuts[p + 1]; a hub may span several.
  int stripe_shift = 6;   // A stripe is also the block of columns that a bitmap tile covers.
  bool types_ascending = true;
  bool copies_columns = false;      // Whether each part has gradients of k and v of its own.
  std::vector<uint8_t> block_rows;  // Whether each row may join blocks; empty if none may.
};

constexpr int kMaxStripeShift = 11;

}  // namespace hopgt
