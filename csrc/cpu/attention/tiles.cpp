#include "cpu/attention/tiles.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace hopgt {
namespace {

constexpr int kListTile = 256;     // Scattered rows of k, v and their gradients must fit in L2.
constexpr int kBitmapBatch = 512;  // Sets that share one sweep over the columns.
// Of 64 columns: where a block and a tile take the same time, measured at width 64.
constexpr int kMinBlockMembers = simd::kBytes == 64 ? 18 : 26;
constexpr size_t kMinBlockRows = 8;  // Fewer do not repay transposing the columns.

[[maybe_unused]] constexpr auto kBitPositions = [] {
  std::array<std::array<int32_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    for (unsigned bits = byte, count = 0; bits; bits &= bits - 1) {
      table[byte][count++] = std::countr_zero(bits);
    }
  }
  return table;
}();

// Writes the positions of the set bits, plus `first`, and may overhang them by a vector.
HOPGT_INLINE int32_t* decode(uint64_t bits, int32_t first, int32_t* out) {
  const int count = std::popcount(bits);
  if (count <= 6) {
    for (int i = 0; i < 6; ++i, bits &= bits - 1) out[i] = first + std::countr_zero(bits);
    return out + count;
  }
#ifdef __AVX512F__
  for (int bit = 0; bit < 64; bit += 16) {
    const auto nodes = (__m512i)(simd::iota<simd::Vec<int32_t>>() + (first + bit));
    const uint16_t mask = static_cast<uint16_t>(bits >> bit);
    _mm512_storeu_si512(out, _mm512_mask_compress_epi32(nodes, mask, nodes));
    out += std::popcount(mask);
  }
#else
  for (int bit = 0; bit < 64; bit += 8) {
    const uint8_t byte = static_cast<uint8_t>(bits >> bit);
    simd::store(out, simd::load<simd::Vec<int32_t, 8>>(kBitPositions[byte].data()) + (first + bit));
    out += std::popcount(byte);
  }
#endif
  return out;
}

class Tiler {
 public:
  Tiler(const Attention& problem, const Plan& plan, int owner, const Visitor& visit)
      : sets_(problem.sets),
        labels_(problem.labels),
        plan_(plan),
        owner_(plan.parts() > 1 ? owner : kAnyOwner),
        visit_(visit),
        node_type_(labels_.node_type.at<int64_t>()),
        num_types_(problem.inputs.type_emb.shape[1]),
        needs_edges_(problem.inputs.edge_emb || (labels_.seed && labels_.edge_ids)) {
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
        const int64_t words = sets_.bitmaps.shape[1];
        bitmaps_[num_bitmaps_++] = {set, row, sets_.bitmaps.at<uint64_t>(starts[set]),
                                    begin * words / count, end * words / count};
        if (num_bitmaps_ == kBitmapBatch) sweep_bitmaps();
      } else if (needs_edges_ && hop == plan_.direct_set) {
        add_list<true>(direct_, set, row, sets_.members.at<int32_t>(starts[set]), begin, end);
      } else {
        add_list<false>(plain_, set, row, sets_.members.at<int32_t>(starts[set]), begin, end);
      }
      if (++hop == plan_.sets_per_row) hop = 0, ++row;
    }
    sweep_bitmaps();
    flush(plain_);
    flush(direct_);
  }

 private:
  struct Bitmap {
    int64_t set, row;
    const uint64_t* words;
    int64_t begin, end;
    uint32_t in_blocks = 0;  // A bit for each word of the current stripe that a block has taken.
  };

  template <bool Edges>
  HOPGT_INLINE void add_list(Tile& tile, int64_t set, int64_t row, const int32_t* members,
                             int64_t begin, int64_t end) {
    const int64_t first_edge = Edges ? *labels_.edge_starts.at<int64_t>(row) : 0;
    const int owner = owner_;
    while (begin < end) {
      int size = tile.size;
      for (const int64_t stop = std::min(end, begin + kListTile); begin < stop; ++begin) {
        const int32_t member = members[begin];
        tile.member[size] = member;
        if constexpr (Edges) tile.edge[size] = first_edge + begin;
        size += owner == kAnyOwner || plan_.owner(member) == owner;
      }
      add_segments(tile, set, row, size - tile.size, kListTile);
    }
  }

  // A stripe at a time, so that its rows of k and v stay in L1 while every set passes over them.
  void sweep_bitmaps() {
    if (num_bitmaps_ == 0) return;
    flush(plain_);
    plain_.from_lists = false;
    const int64_t stripe_words = int64_t{1} << (plan_.stripe_shift - 6);
    for (int64_t first = 0; first < sets_.bitmaps.shape[1]; first += stripe_words) {
      if (owner_ != kAnyOwner && plan_.owner(64 * first) != owner_) continue;
      for (int64_t word = first; word < first + stripe_words; ++word)
        offer_block(word, word - first);
      for (Bitmap& bitmap : std::span(bitmaps_, num_bitmaps_)) {
        const uint32_t in_blocks = std::exchange(bitmap.in_blocks, 0);
        int32_t *const start = plain_.member + plain_.size, *out = start;
        const int64_t end = std::min(first + stripe_words, bitmap.end);
        __builtin_prefetch(bitmap.words + first + 8);
        for (int64_t word = std::max(first, bitmap.begin); word < end; ++word) {
          if (bitmap.words[word] && !(in_blocks >> (word - first) & 1))
            out = decode(bitmap.words[word], static_cast<int32_t>(64 * word), out);
        }
        add_segments(plain_, bitmap.set, bitmap.row, static_cast<int>(out - start), Tile::kFull);
      }
    }
    flush(plain_);
    plain_.from_lists = true;
    num_bitmaps_ = 0;
  }

  void offer_block(int64_t word, int64_t word_in_stripe) {
    const int64_t first = Block::kColumns * word;
    if (plan_.block_rows.empty() || first + Block::kColumns > plan_.num_nodes) return;
    const int64_t type = node_type_ ? node_type_[first] : 0;
    if (node_type_ && std::count(node_type_ + first, node_type_ + first + Block::kColumns, type) <
                          Block::kColumns)
      return;
    size_t rows = 0;
    for (Bitmap& bitmap : std::span(bitmaps_, num_bitmaps_)) {
      const int64_t row_type = node_type_ ? *labels_.row_type.at<int64_t>(bitmap.row) : 0;
      block_rows_[rows] = {bitmap.set, bitmap.row, row_type * num_types_ + type,
                           bitmap.words[word]};
      block_bitmaps_[rows] = &bitmap;
      rows += (std::popcount(bitmap.words[word]) >= kMinBlockMembers) & (word >= bitmap.begin) &
              (word < bitmap.end) & plan_.block_rows[bitmap.row];
    }
    if (rows < kMinBlockRows || !visit_.block({first, {block_rows_, rows}})) return;
    for (Bitmap* bitmap : std::span(block_bitmaps_, rows))
      bitmap->in_blocks |= 1u << word_in_stripe;
    check_interrupt();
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
      const int32_t last = member[count - 1];
      for (int pad = 0; pad < kGroup - 1; ++pad) member[count + pad] = last;
      if (tile.has_edges) {
        int64_t* edge = tile.edge + tile.size + count;
        std::fill_n(edge, kGroup - 1, int64_t{edge[-1]});
      }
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
      const int64_t* ids = labels_.edge_ids.at<int64_t>();
      const int64_t* rows = labels_.edge_type ? labels_.edge_type.at<int64_t>() : ids;
      for (int i = 0; i < tile.size; ++i) {
        tile.edge_row[i] = rows[tile.edge[i]];
        tile.dropout_id[i] = static_cast<uint32_t>(ids ? ids[tile.edge[i]] : tile.member[i]);
      }
    }
    if (++flushed_ % 64 == 0) check_interrupt();
    visit_.tile(tile);
    tile.size = tile.num_segments = 0;
  }

  const Sets& sets_;
  const AttentionLabels& labels_;
  const Plan& plan_;
  const int owner_;
  const Visitor& visit_;
  const int64_t* node_type_;
  const int64_t num_types_;
  const bool needs_edges_;
  int64_t flushed_ = 0;
  int num_bitmaps_ = 0;
  Tile plain_, direct_;
  Bitmap bitmaps_[kBitmapBatch];
  BlockRow block_rows_[kBitmapBatch];
  Bitmap* block_bitmaps_[kBitmapBatch];
  int32_t other_members_[1 << kMaxStripeShift];
  int64_t other_edges_[kListTile];
};

}  // namespace

void visit_pairs(const Attention& problem, const Plan& plan, int part, int owner,
                 const Visitor& visit) {
  [[maybe_unused]] const simd::FlushSubnormals flush;
  std::make_unique<Tiler>(problem, plan, owner, visit)->run(plan.cuts[part], plan.cuts[part + 1]);
}

}  // namespace hopgt
