// Attention and aggregation over sets. The structs mirror hopgt/ops/sets/reduce_sets.py.
//
// traversal/ visits the (set, member) pairs, and is a template over a policy: a file of
// reductions/, or softmax/ with a file of scores/. docs/sets.md explains tiles and blocks.
#pragma once

#include <string>

#include "sets.h"

namespace hopgt {

struct SetInputs {
  View q, k, v, att, type_emb, edge_emb, edge_attr, weight;
};

struct SetLabels {
  View row_type, node_type, edge_starts, edge_type, edge_ids, seed;
};

struct SetSettings {
  std::string policy;  // A score of the softmax, or "sum", "mean", "max" or "min".
  int64_t loops;  // If not negative, self-loops are replaced by one for each of the first rows.
  double negative_slope;
  uint32_t drop_below;
  double kept_scale;
};

struct SetProblem {
  SetInputs inputs;
  Sets sets;
  SetLabels labels;
  SetSettings settings;
};

// `result` is `z` plus `bias`, which is None, one set's values or all. It may be `z` itself.
struct SetOutputs {
  View z, statistics, bias, result;
};

void sets_forward(const SetProblem& problem, SetOutputs outputs, int threads);

// `grads` are contiguous and arrive uninitialised. Those of k and v may be one tensor, and those
// of edge_attr and weight may be None.
void sets_backward(const SetProblem& problem, View z, View statistics, View dz, SetInputs grads,
                   int threads);

// The two passes of one policy. Each is compiled from a file of scores/ or reductions/.
struct SetKernels {
  decltype(&sets_forward) forward;
  decltype(&sets_backward) backward;
};

extern const SetKernels kAdditiveKernels, kDotKernels, kSumKernels, kExtremumKernels;

}  // namespace hopgt
