#include "cpu/sets/traversal/plan.h"

#include <algorithm>
#include <span>

#include "cpu/parallel.h"
#include "cpu/route_log.h"

namespace hopgt {
namespace {

constexpr int64_t kSetCost = 4;             // In pairs: the fixed work of a set.
constexpr int64_t kMinPartWork = 1 << 17;   // Pairs times channels that are worth a thread.
constexpr int64_t kMinSegmentMembers = 20;  // Below this, a stripe is too narrow for its bitmaps.
constexpr int64_t kMostCopied = 1 << 24;    // Values in the copies of all parts.

std::span<const int64_t> values(const View& view) {
  return {view.at<int64_t>(), static_cast<size_t>(view.numel())};
}

bool all_below(const View& view, uint64_t limit) {
  bool within = true;
  for (const uint64_t value : values(view)) within &= value < limit;
  return within;
}

std::vector<Plan::Span> equal_spans(std::span<const int64_t> counts, int64_t cost, int64_t parts) {
  std::vector<Plan::Span> spans(parts);
  for (int64_t part = 1, set = 0, before = 0; part < parts; ++part) {
    const int64_t wanted = cost * part / parts;
    while (before + counts[set] + kSetCost <= wanted) before += counts[set++] + kSetCost;
    spans[part - 1].to = spans[part].from = {set, std::max<int64_t>(0, wanted - before - kSetCost)};
  }
  spans.back().to = {std::ssize(counts), 0};
  return spans;
}

}  // namespace

Plan::Plan(const SetProblem& problem, int threads)
    : num_nodes(problem.inputs.v.shape[0]),
      sets_per_row(problem.sets.counts.shape[1]),
      direct_set(sets_per_row > 1),
      in_order(sets_per_row == 1) {
  const auto& [inputs, sets, labels, settings] = problem;
  const auto counts = values(sets.counts), starts = values(sets.starts);
  const int64_t listed = sets.members.numel();
  int64_t pairs = 0, direct_pairs = 0, bitmaps = 0, bitmap_pairs = 0, longest = 0;
  bool intact = true;
  for (size_t set = 0; set < counts.size();) {
    for (int64_t hop = 0; hop < sets_per_row; ++hop, ++set) {
      const int64_t count = counts[set];
      const bool dense = is_bitmap(hop, count, num_nodes);
      intact &= count >= 0 && (dense ? starts[set] < sets.bitmaps.shape[0] && count <= num_nodes
                                     : count <= listed - starts[set]);
      in_order &= starts[set] == pairs;
      pairs += count;
      direct_pairs += hop == direct_set ? count : 0;
      longest = std::max(longest, count);
      bitmaps += dense;
      bitmap_pairs += dense ? count : 0;
    }
  }
  if (!intact || (labels.edge_type && direct_pairs != labels.edge_type.numel()) ||
      !all_below(labels.edge_type, inputs.edge_emb.shape[0]) ||
      !all_below(labels.row_type, inputs.type_emb.shape[0]) ||
      !all_below(labels.node_type, inputs.type_emb.shape[1])) {
    throw std::invalid_argument("a tensor of the hops or edges was changed after they were made");
  }
  types_ascending = std::ranges::is_sorted(values(labels.node_type));

  const int64_t cost = pairs + kSetCost * static_cast<int64_t>(counts.size());
  const int64_t channels = inputs.v.shape[1] * (inputs.k.shape[2] + inputs.v.shape[2] + 16);
  const int64_t parts = std::clamp<int64_t>(cost * channels / kMinPartWork, 1, threads);
  const double density = bitmaps ? static_cast<double>(bitmap_pairs) / bitmaps / num_nodes : 1;
  while (stripe_shift < kMaxStripeShift && density * (1 << stripe_shift) < kMinSegmentMembers &&
         num_nodes >> stripe_shift > 8 * parts) {
    ++stripe_shift;
  }

  // Every part pays a fixed cost for each column that it visits, and for each set and list entry.
  const int64_t num_sets = std::ssize(counts);
  if (parts > 1 && bitmap_pairs > 4 * parts * listed && 2 * num_sets + listed / 8 <= num_nodes &&
      num_nodes >> stripe_shift >= 8 * parts && (parts - 1) * num_sets * channels <= kMostCopied) {
    split = Split::kColumns;
    spans.assign(parts, {{0, 0}, {num_sets, 0}});
  } else {
    spans = equal_spans(counts, cost, parts);
  }

  suits_blocks =
      (bitmaps || is_long_list(longest)) && num_nodes >= 64 && inputs.v.dtype == DType::kFloat32;
}

void Plan::choose_copies(const SetProblem& problem, int threads) {
  if (parts() == 1) return;
  if (split == Split::kColumns) return log_route("split columns");
  const auto& [inputs, sets, labels, settings] = problem;
  // In a batch of graphs, or of relations, a part's edges come from a narrow range of nodes.
  member_ranges.assign(parts(), {0, num_nodes});
  parallel_for(in_order ? parts() - 1 : 0, threads, [&](int64_t task, int) {
    const auto [from, to] = spans[task + 1];
    const auto at = [&](Cut cut) {
      const bool is_past = cut.set == problem.sets.counts.numel();
      return problem.sets.members.at<int32_t>() +
             (is_past ? problem.sets.members.numel()
                      : *problem.sets.starts.at<int64_t>(cut.set) + cut.offset);
    };
    int32_t lowest = INT32_MAX, highest = -1;
    for (const int32_t member : std::span(at(from), at(to)))
      lowest = std::min(lowest, member), highest = std::max(highest, member);
    int64_t first = lowest, end = highest + int64_t{1};
    if (const int64_t loops = problem.settings.loops; from.set < loops)
      first = std::min(first, from.set), end = std::max(end, std::min(to.set + 1, loops));
    member_ranges[task + 1] = {std::min(first, end), end};
  });
  int64_t copied = 0;
  for (int part = 1; part < parts(); ++part)
    copied += member_ranges[part].second - member_ranges[part].first;
  const int64_t row = inputs.v.shape[1] * (inputs.k.shape[2] + inputs.v.shape[2]);
  const int64_t rounds_cost = (parts() - 1) * (8 * sets.counts.numel() + sets.members.numel() / 4);
  if (4 * copied <= rounds_cost && copied * row <= kMostCopied) split = Split::kRowsAndCopies;
  log_route(split == Split::kRows ? "split rows" : "split rows, with copies");
}

}  // namespace hopgt
