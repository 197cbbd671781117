#include "cpu/sets/traversal/tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "cpu/parallel.h"
#include "cpu/route_log.h"
#include "cpu/simd/select.h"

namespace hopgt {
namespace {

constexpr int kListTile = 512;  // Scattered rows of k, v and their gradients must fit in L2.
constexpr int kBitmapBatch = Block::kMostRows;  // Sets that share one sweep over the columns.
// Fewer rows, or fewer members beyond those that pay for the rows, do not repay the transposes.
constexpr int kMinFullRows = 8, kMinFullSurplus = 48;
constexpr int kMinBlockSurplus = 128;  // Pairs beyond two a row, to repay the passes over columns.

// The number of members, out of 64, at which a full row costs the same as a thin one. It rises with
// the channels that a thin row handles per pass; a width that is no whole vector takes several
// passes.
int min_full_members(const SetInputs& inputs) {
  constexpr int kLanes = simd::kLanes<float>;
  const int passes =
      std::max(1, std::popcount<uint64_t>((inputs.k ? inputs.k : inputs.v).shape[2] % kLanes));
  const int64_t channels = (inputs.k.shape[2] + inputs.v.shape[2]) / passes;
  return static_cast<int>(10 + 38 * channels / (channels + 3 * kLanes));
}

// The columns whose rows of k and v fit in L2 beside their gradients; 0 if stripes gain nothing.
int64_t list_stripe(const SetProblem& problem, const Plan& plan) {
  constexpr int64_t kStripeValues = 1 << 17;
  const int64_t values = problem.inputs.k.numel() + problem.inputs.v.numel();
  const bool ascending = plan.sets_per_row > 1;
  if (!ascending || values < 16 * kStripeValues) return 0;
  return ceil_div(plan.num_nodes, values / kStripeValues);
}

class Tiler {
 public:
  Tiler(const SetProblem& problem, const Plan& plan, int owner, const Visitor& visit)
      : sets_(problem.sets),
        labels_(problem.labels),
        plan_(plan),
        owner_(plan.parts() > 1 ? owner : kAnyOwner),
        visit_(visit),
        node_type_(labels_.node_type.at<int64_t>()),
        num_types_(problem.inputs.type_emb.shape[1]),
        loops_(problem.settings.loops),
        needs_edges_(problem.inputs.edge_emb || problem.inputs.weight ||
                     (labels_.seed && labels_.edge_ids)),
        words_(ceil_div<int64_t>(plan.num_nodes, 64)),
        list_stripe_(list_stripe(problem, plan)),
        min_full_members_(min_full_members(problem.inputs)) {
    direct_.has_edges = true;
  }

  void run(Plan::Cut from, Plan::Cut to) {
    const int64_t *counts = sets_.counts.at<int64_t>(), *starts = sets_.starts.at<int64_t>();
    int64_t row = from.set / plan_.sets_per_row, hop = from.set % plan_.sets_per_row;
    for (int64_t set = from.set; set < to.set + (to.offset > 0); ++set) {
      const int64_t count = counts[set];
      const int64_t begin = set == from.set ? from.offset : 0;
      const int64_t end = set == to.set ? to.offset : count;
      if (is_bitmap(hop, count, plan_.num_nodes)) {
        add_bitmap({set, row, sets_.bitmaps.at<uint64_t>(starts[set]), begin * words_ / count,
                    end * words_ / count});
      } else if (loops_ >= 0) {
        const int32_t* const members = sets_.members.at<int32_t>(starts[set]);
        needs_edges_ ? add_list<true, true>(direct_, set, row, members, begin, end)
                     : add_list<false, true>(plain_, set, row, members, begin, end);
      } else if (needs_edges_ && hop == plan_.direct_set) {
        add_list<true>(direct_, set, row, sets_.members.at<int32_t>(starts[set]), begin, end);
      } else if (plan_.may_join_blocks(row) && plan_.is_long_list(count)) {
        add_as_bitmap({set, row, sets_.members.at<int32_t>(starts[set]), begin, end});
      } else if (list_stripe_ && (end - begin) * list_stripe_ >= kGroup * plan_.num_nodes) {
        lists_.push_back({set, row, sets_.members.at<int32_t>(starts[set]), begin, end});
        if (lists_.size() == kBitmapBatch) sweep_lists();
      } else {
        add_list<false>(plain_, set, row, sets_.members.at<int32_t>(starts[set]), begin, end);
      }
      if (++hop == plan_.sets_per_row) hop = 0, ++row;
    }
    sweep_lists();
    sweep_bitmaps();
    flush(plain_);
    flush(direct_);
  }

 private:
  using Choice = std::array<uint64_t, kBitmapBatch / 64>;  // A bit for each bitmap.

  // The same word of each bitmap.
  struct Words {
    std::array<uint64_t, kBitmapBatch> of;
    Choice left;  // Those with members that no block has taken.
  };

  struct Bitmap {
    int64_t set, row;
    const uint64_t* words;
    int64_t begin, end;
  };

  struct List {
    int64_t set, row;
    const int32_t* members;
    int64_t begin, end;
  };

  // A new self-loop comes first in its set, and is numbered after all given edges.
  template <bool Edges, bool Loops = false>
  HOPGT_INLINE void add_list(Tile& tile, int64_t set, int64_t row, const int32_t* members,
                             int64_t begin, int64_t end) {
    const int64_t first_edge = Edges ? *labels_.edge_starts.at<int64_t>(row) : 0;
    const int64_t* const ids = labels_.edge_ids.at<int64_t>();
    const int owner = owner_;
    bool adds_loop = Loops && begin == 0 && row < loops_;
    while (begin < end || adds_loop) {
      int size = tile.size;
      if (std::exchange(adds_loop, false)) {
        tile.member[size] = static_cast<int32_t>(row);
        if constexpr (Edges) tile.edge[size] = sets_.members.shape[0] + row;
        size += owner == kAnyOwner || plan_.owner(row) == owner;
      }
      for (const int64_t stop = std::min(end, begin + kListTile); begin < stop; ++begin) {
        const int32_t member = members[begin];
        tile.member[size] = member;
        if constexpr (Edges) tile.edge[size] = ids ? ids[first_edge + begin] : first_edge + begin;
        size += (owner == kAnyOwner || plan_.owner(member) == owner) & !(Loops && member == row);
      }
      add_segments(tile, set, row, size - tile.size, kListTile);
    }
  }

  // Long lists go a stripe of columns at a time too, and so share the rows that they fetch.
  void sweep_lists() {
    for (int64_t column = 0; !lists_.empty() && column < plan_.num_nodes; column += list_stripe_) {
      for (List& list : lists_) {
        int64_t end = list.begin;
        while (end < list.end && list.members[end] < column + list_stripe_) ++end;
        add_list<false>(plain_, list.set, list.row, list.members, std::exchange(list.begin, end),
                        end);
      }
    }
    lists_.clear();
  }

  void add_bitmap(const Bitmap& bitmap) {
    for_blocks_[num_bitmaps_ / 64] |= uint64_t{plan_.may_join_blocks(bitmap.row)}
                                      << num_bitmaps_ % 64;
    bitmaps_[num_bitmaps_++] = bitmap;
    if (num_bitmaps_ == kBitmapBatch) sweep_bitmaps();
  }

  void add_as_bitmap(const List& list) {
    std::vector<uint64_t>& words = converted_[num_bitmaps_];
    words.assign(words_, 0);
    uint64_t word = 0;  // Members ascend, so each word is built in a register.
    for (int64_t i = list.begin, last = 0; i < list.end; ++i) {
      const int64_t member = list.members[i], index = member >> 6;
      word = (word & -uint64_t{index == std::exchange(last, index)}) | uint64_t{1} << (member & 63);
      words[index] = word;
    }
    add_bitmap({list.set, list.row, words.data(), 0, words_});
  }

  // A stripe at a time, so that its rows of k and v stay in L1 while every set passes over them.
  void sweep_bitmaps() {
    if (num_bitmaps_ == 0) return;
    flush(plain_);
    plain_.scattered = plan_.stripe_shift > 6;
    const int stripe_words = 1 << (plan_.stripe_shift - 6);
    const int64_t words = words_;
    const auto first_owned = [&](int64_t word) {
      while (word < words && owner_ != kAnyOwner && plan_.owner(64 * word) != owner_)
        word += stripe_words;
      return word;
    };
    stripe_.resize(stripe_words);
    for (int64_t first = first_owned(0), next; first < words; first = next) {
      next = first_owned(first + stripe_words);
      const int count = static_cast<int>(std::min<int64_t>(stripe_words, words - first));
      for (int i = 0; i < count; ++i) {
        load_words(first + i, stripe_[i]);
        offer_block(first + i, i + 1 < count ? first + i + 1 : next, stripe_[i]);
      }
      add_rest_of_stripe(first, count);
    }
    flush(plain_);
    plain_.scattered = true;
    num_bitmaps_ = 0;
    for_blocks_ = {};
  }

  void load_words(int64_t word, Words& words) const {
    words.left = {};
    for (int first = 0; first < num_bitmaps_; first += 64) {
      uint64_t left = 0;
      for (int i = std::min(first + 64, num_bitmaps_) - 1; i >= first; --i) {
        const Bitmap& bitmap = bitmaps_[i];
        __builtin_prefetch(bitmap.words + word + 8, 0, 2);
        const uint64_t bits = word >= bitmap.begin && word < bitmap.end ? bitmap.words[word] : 0;
        words.of[i] = bits;
        left = 2 * left + (bits != 0);
      }
      words.left[first / 64] = left;
    }
  }

  static HOPGT_INLINE void for_each(const Choice& choice, auto visit) {
    for (int part = 0; part < std::ssize(choice); ++part) {
      for (uint64_t bits = choice[part]; bits; bits &= bits - 1)
        visit(64 * part + std::countr_zero(bits));
    }
  }

  void offer_block(int64_t word, int64_t next_word, Words& words) {
    constexpr int kColumns = Block::kColumns;
    // The last block reaches back into the one before, so that it has all its columns.
    const int64_t first = std::min(kColumns * word, plan_.num_nodes - kColumns);
    const int overlap = static_cast<int>(kColumns * word - first);
    if (plan_.block_rows.empty() || (owner_ != kAnyOwner && plan_.owner(first) != owner_)) return;
    const int64_t* types = node_type_ ? node_type_ + first : nullptr;
    if (types && std::count(types, types + kColumns, *types) < kColumns) return;

    Choice chosen = {};
    std::ranges::transform(words.left, for_blocks_, chosen.begin(), std::bit_and{});
    // Rows go by falling number of members, which makes the lengths of their loops predictable.
    int places[kColumns + 1] = {}, rows = 0, pairs = 0, full = 0, surplus = 0, last = 0;
    for_each(chosen, [&](int i) { ++places[std::popcount(words.of[last = i])]; });
    for (int members = kColumns; members > 0; --members) {
      const int count = std::exchange(places[members], rows);
      rows += count, pairs += count * members;
      if (members >= min_full_members_)
        full = rows, surplus += count * (members - min_full_members_);
    }
    if (pairs < kMinBlockSurplus + 2 * rows) return;
    if (full < kMinFullRows || surplus < kMinFullSurplus) full = 0;
    full -= full % Block::kFullStep;
    for_each(chosen, [&](int i) {
      const Bitmap& bitmap = bitmaps_[i];
      const int64_t type_pair =
          types ? *labels_.row_type.at<int64_t>(bitmap.row) * num_types_ + *types : 0;
      block_rows_[places[std::popcount(words.of[i])]++] = {bitmap.set, bitmap.row, type_pair,
                                                           words.of[i] << overlap};
    });
    const std::span<const BlockRow> all(block_rows_, rows);
    const Block block{first, kColumns * next_word, all.first(full), all.subspan(full),
                      bitmaps_[last].set};
    if (!visit_.block(block)) return;
    if (full > 0) log_route("full rows");
    if (full < rows) log_route("thin rows");
    std::ranges::transform(words.left, chosen, words.left.begin(), std::bit_xor{});
    check_interrupt();
  }

  void add_rest_of_stripe(int64_t first, int count) {
    Choice left = {};
    for (int word = 0; word < count; ++word)
      std::ranges::transform(left, stripe_[word].left, left.begin(), std::bit_or{});
    for_each(left, [&](int i) {
      int32_t *const start = plain_.member + plain_.size, *out = start;
      for (int word = 0; word < count; ++word) {
        const Words& words = stripe_[word];
        const uint64_t bits = words.of[i] & -(words.left[i / 64] >> i % 64 & 1);
        out = simd::store_set_bits(bits, static_cast<int32_t>(64 * (first + word)), out);
      }
      add_segments(plain_, bitmaps_[i].set, bitmaps_[i].row, static_cast<int>(out - start),
                   Tile::kFull);
    });
  }

  // Adopts the `count` ascending members just written past the tile's end, a node type at a time.
  HOPGT_INLINE void add_segments(Tile& tile, int64_t set, int64_t row, int count, int full) {
    while (count > 0) {
      int32_t* member = tile.member + tile.size;
      int64_t type_pair = 0;
      int others = 0;
      if (node_type_) {
        const int64_t type = node_type_[member[0]];
        type_pair = *labels_.row_type.at<int64_t>(row) * num_types_ + type;
        if (!plan_.types_ascending || node_type_[member[count - 1]] != type) {
          others = set_aside_other_types(tile, count, type);
          count -= others;
        }
      }
      std::fill_n(member + count, kGroup - 1, kPadding);
      if (tile.has_edges) std::fill_n(tile.edge + tile.size + count, kGroup - 1, 0);
      tile.segment[tile.num_segments++] = {set, row, type_pair, tile.size, count};
      tile.size = tile.segment[tile.num_segments - 1].padded_end();
      if (tile.size >= full) flush(tile);
      if (others) {
        std::copy_n(other_members_, others, tile.member + tile.size);
        if (tile.has_edges) std::copy_n(other_edges_, others, tile.edge + tile.size);
      }
      count = others;
    }
  }

  int set_aside_other_types(Tile& tile, int count, int64_t type) {
    int kept = tile.size, others = 0;
    for (int index = tile.size, end = index + count; index < end; ++index) {
      const int32_t member = tile.member[index];
      tile.member[kept] = other_members_[others] = member;
      if (tile.has_edges) tile.edge[kept] = other_edges_[others] = tile.edge[index];
      const bool same = node_type_[member] == type;
      kept += same;
      others += !same;
    }
    return others;
  }

  void flush(Tile& tile) {
    if (tile.size == 0) return;
    if (tile.has_edges) {
      const int64_t* types = labels_.edge_type.at<int64_t>();
      const bool has_ids = static_cast<bool>(labels_.edge_ids);
      for (int i = 0; i < tile.size; ++i) {
        const int64_t edge = tile.edge[i];
        tile.edge_row[i] = (types ? types[edge] : edge) | tile.member[i] >> 31;  // Or kPadding.
        tile.dropout_id[i] = static_cast<uint32_t>(has_ids ? edge : tile.member[i]);
      }
    }
    if (++flushed_ % 64 == 0) check_interrupt();
    log_route("tiles");
    visit_.tile(tile);
    tile.size = tile.num_segments = 0;
  }

  const Sets& sets_;
  const SetLabels& labels_;
  const Plan& plan_;
  const int owner_;
  const Visitor& visit_;
  const int64_t* node_type_;
  const int64_t num_types_;
  const int64_t loops_;
  const bool needs_edges_;
  const int64_t words_, list_stripe_;
  const int min_full_members_;
  int64_t flushed_ = 0;
  int num_bitmaps_ = 0;
  Tile plain_, direct_;
  Bitmap bitmaps_[kBitmapBatch];
  BlockRow block_rows_[kBitmapBatch];
  Choice for_blocks_ = {};
  std::vector<uint64_t> converted_[kBitmapBatch];
  std::vector<Words> stripe_;
  std::vector<List> lists_;
  int32_t other_members_[1 << kMaxStripeShift];
  int64_t other_edges_[kListTile];
};

}  // namespace

void visit_pairs(const SetProblem& problem, const Plan& plan, int part, int owner,
                 const Visitor& visit) {
  [[maybe_unused]] const simd::FlushSubnormals flush;
  std::make_unique<Tiler>(problem, plan, owner, visit)
      ->run(plan.spans[part].from, plan.spans[part].to);
}

}  // namespace hopgt
