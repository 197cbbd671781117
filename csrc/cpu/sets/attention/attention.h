// Hop and edge attention. The records are those of hopgt/ops/sets/set_attention.py.
#pragma once

#include "sets.h"

namespace hopgt {

struct AttentionInputs {
  View q, k, v, att, type_emb, edge_emb, edge_attr;
};

struct AttentionLabels {
  View row_type, node_type, edge_starts, edge_type, edge_ids, seed;
};

struct AttentionSettings {
  double negative_slope;
  uint32_t drop_below;
  double kept_scale;
};

struct Attention {
  AttentionInputs inputs;
  Sets sets;
  AttentionLabels labels;
  AttentionSettings settings;
};

// Makes each row's incoming edges a set, or returns false if an index is out of range. With
// `self_loops` it first does what `replace_loops` of the reference does, and leaves zeros in the
// end of `grouped` for the edges that were dropped.
bool edge_sets(View edge_index, int64_t num_nodes, bool self_loops, View counts, InEdges grouped,
               int threads);

void attention_forward(const Attention& problem, View z, View softmax, int threads);

// `grads` are contiguous and arrive uninitialised. Those of k and v may be one tensor, and
// that of edge_attr may be None.
void attention_backward(const Attention& problem, View z, View softmax, View dz,
                        AttentionInputs grads, int threads);

}  // namespace hopgt
