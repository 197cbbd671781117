#include "cpu/searches/hop_partition/subgraph.h"

#include "cpu/searches/hop_partition/frontier.h"

namespace hopgt {
namespace {

using simd::Ints, simd::kInts;

constexpr int kMostHops = 256;      // Each hop passes over all edges so far, needed or not.
constexpr int kMostEdges = 65'000;  // So that places fit 16 bits.

}  // namespace

// Past a third of the graph, a search with whole vectors of targets is faster.
SubgraphSearch::SubgraphSearch(const InEdges& graph)
    : starts_(graph.starts.at<int64_t>()),
      sources_(graph.sources.at<int32_t>()),
      most_edges_(std::min(graph.sources.shape[0],
                           std::clamp<int64_t>(graph.sources.shape[0] / 3, 512, kMostEdges))),
      place_of_(graph.num_rows()),
      nodes_(new int32_t[1 + Subgraph::kTargets + most_edges_ + kPadding]),
      edge_sources_(new int32_t[Subgraph::kTargets + most_edges_ + kPadding]),
      edge_destinations_(new int32_t[most_edges_ + kPadding]),
      sorter_(graph.num_rows()) {}

// Turns `edge_sources_[first .. end)` into places, of which there were `size`. Gives their number.
int32_t SubgraphSearch::place_sources(int32_t first, int32_t end, int32_t size) {
  Subgraph::Place* const place_of = place_of_.data();
  int32_t* const nodes = nodes_.get();
  for (int32_t& source : std::span(&edge_sources_[first], end - first)) {
    const int32_t node = source, is_new = place_of[node] == 0;
    place_of[node] = source = place_of[node] | (size & -is_new);
    nodes[size] = node;
    size += is_new;
  }
  return size;
}

bool SubgraphSearch::cut_out(const int64_t* targets, std::span<const int64_t> rows,
                             int64_t num_hops, Subgraph& subgraph) {
  if (num_hops > kMostHops) return false;
  int32_t *const sources = edge_sources_.get(), *const destinations = edge_destinations_.get();
  for (size_t row = 0; row < rows.size(); ++row)
    sources[row] = subgraph.targets[row] = targets[rows[row]];
  int32_t size = place_sources(0, rows.size(), 1), edges = 0;
  std::copy_n(sources, rows.size(), subgraph.target_places);
  subgraph.rows = rows;
  subgraph.levels.assign(num_hops + 1, {size, 0});
  for (int32_t hop = 0, place = 1; hop < num_hops; ++hop) {
    const int32_t first = edges;
    for (; place < size; ++place) {
      const int64_t start = starts_[nodes_[place]], degree = starts_[nodes_[place] + 1] - start;
      if (edges + degree > most_edges_) {
        for (const int32_t node : std::span(&nodes_[1], size - 1)) place_of_[node] = 0;
        return false;
      }
      using Some = simd::Vec<int32_t, std::min(kInts, 8)>;  // Wider stores mostly straddle lines.
      int64_t done = 0;
      do {  // Most rows take one vector, so the loop's end is predictable.
        simd::store(sources + edges + done, simd::load<Some>(sources_ + start + done));
        simd::store(destinations + edges + done, simd::splat<Some>(place));
      } while ((done += simd::kSize<Some>) < degree);
      edges += degree;
    }
    subgraph.levels[hop].edges = edges;
    subgraph.levels[hop + 1].places = size = place_sources(first, edges, size);
  }
  subgraph.edges.resize(edges);
  for (int32_t edge = 0; edge < edges; ++edge) {
    subgraph.edges[edge] = {Subgraph::Place(sources[edge]), Subgraph::Place(destinations[edge])};
  }
  sorter_.sort(&nodes_[1], size - 1);
  subgraph.nodes.assign(&nodes_[1], &nodes_[size]);
  subgraph.places.resize(size - 1);
  for (int32_t i = 1; i < size; ++i)
    subgraph.places[i - 1] = std::exchange(place_of_[nodes_[i]], 0);
  return true;
}

// Calls visit(hop, the targets that first reach each place at that hop), while there are any.
void SubgraphSearch::for_each_hop(const Subgraph& subgraph, auto visit) {
  const int64_t size = subgraph.levels.back().places;
  words_.assign(3 * size, 0);
  uint64_t *const seen = words_.data(), *const current = seen + size, *const next = current + size;
  for (size_t row = 0; row < subgraph.rows.size(); ++row) {
    next[subgraph.target_places[row]] |= uint64_t{1} << row;
  }
  for (int64_t hop = 0; hop < std::ssize(subgraph.levels); ++hop) {
    const auto [places, edges] = subgraph.levels[hop];
    uint64_t any = 0;
    for (int32_t place = 0; place < places; ++place) {
      any |= current[place] = next[place] & ~seen[place];
      seen[place] = next[place];  // `next` keeps what it had, so it is all that has been seen.
    }
    if (!any) return;
    visit(hop, current);
#pragma GCC unroll 4
    for (const Subgraph::Edge edge : std::span(subgraph.edges).first(edges)) {
      next[edge.source] |= current[edge.destination];
    }
  }
}

void SubgraphSearch::count(const Subgraph& subgraph, int64_t keep, const View& counts) {
  for_each_hop(subgraph, [&](int64_t hop, const uint64_t* words) {
    int32_t sizes[Subgraph::kTargets] = {};
    count_bits(subgraph.levels[hop].places, [words](int64_t place) { return words[place]; }, sizes);
    for (size_t row = 0; row < subgraph.rows.size(); ++row) {
      counts.at<int64_t>(subgraph.rows[row])[hop] = std::min<int64_t>(sizes[row], keep);
    }
  });
}

// A vector of nodes at a time goes to each row that has some of them. A loop over each node's bits
// would end unpredictably.
void SubgraphSearch::append_frontier(const Subgraph& subgraph, const uint64_t* words,
                                     int32_t* ends) {
  int32_t *const nodes = frontier_.data(), *const pairs = nodes + list_stride_,
                 *const lists = &lists_[0];
  const int32_t* const all_nodes = subgraph.nodes.data();
  const Subgraph::Place* const places = subgraph.places.data();
  int64_t size = 0;
  for (int64_t i = 0, end = std::ssize(subgraph.nodes); i < end; ++i) {
    const uint64_t word = words[places[i]];
    nodes[size] = all_nodes[i];
    std::memcpy(pairs + 2 * size, &word, sizeof word);
    size += word != 0;
  }
  std::fill_n(pairs + 2 * size, 2 * kInts, 0);
  for (int64_t first = 0; first < size; first += kInts) {
    const Ints some_nodes = simd::load<Ints>(nodes + first);
    const Ints a = simd::load<Ints>(pairs + 2 * first),
               b = simd::load<Ints>(pairs + 2 * first + kInts);
    const Ints halves[] = {simd::shuffle<[](int i) { return 2 * i; }>(a, b),
                           simd::shuffle<[](int i) { return 2 * i + 1; }>(a, b)};
    const auto half = [&](unsigned row) { return halves[row / 32]; };
    const auto rows_in = [](Ints bits) -> uint64_t {
      return static_cast<uint32_t>(simd::fold<1>(bits, [](auto a, auto b) { return a | b; })[0]);
    };
    for (uint64_t rows = rows_in(half(0)) | rows_in(half(32)) << 32; rows; rows &= rows - 1) {
      const unsigned row = std::countr_zero(rows);
      const Ints in_sign = (Ints)((simd::Vec<uint32_t>)half(row) << (~row & 31));
      const int32_t end = ends[row];
      ends[row] = end + simd::store_chosen(lists + end, some_nodes, simd::negative(in_sign));
    }
  }
}

void SubgraphSearch::list(const Subgraph& subgraph) {
  constexpr int kRows = Subgraph::kTargets;
  const int64_t size = std::ssize(subgraph.nodes), hops = std::ssize(subgraph.levels);
  if (size + kPadding > list_stride_) {
    list_stride_ = (size + size / 8 + kPadding) / 32 * 32 + 48;  // An odd number of cache lines.
    lists_.reset(new int32_t[kRows * list_stride_]);
    frontier_.resize(3 * list_stride_);
  }
  list_bounds_.resize((hops + 1) * kRows);
  int32_t ends[kRows], *bounds = list_bounds_.data();
  for (int row = 0; row < kRows; ++row) *bounds++ = ends[row] = row * list_stride_;
  for_each_hop(subgraph, [&](int64_t hop, const uint64_t* words) {
    if (hop == 0) {
      for (size_t row = 0; row < subgraph.rows.size(); ++row)
        lists_[ends[row]++] = subgraph.targets[row];
    } else {
      append_frontier(subgraph, words, ends);
    }
    bounds = std::copy_n(ends, kRows, bounds);
  });
  while (bounds < list_bounds_.data() + list_bounds_.size()) {
    bounds = std::copy_n(ends, kRows, bounds);
  }
}

}  // namespace hopgt
