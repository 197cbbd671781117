// The launchers of the neighbour search. hopgt/ops/searches/knn_cuda.py says how they fit together.
#pragma once

#include "../../knn.h"
#include "cuda/device.h"

namespace hopgt::cuda {

// What `knn_plan` reads. The batches are int32 or int64, or None for graph 0.
struct Request {
  View x, y, batch_x, batch_y;
  View each_k;  // [queries], or None for `k`.
  int64_t k;
  int64_t graph_limit;  // At most the length of `segments`.
  bool skip_self;
};

// Fills the `segments` and `counts` of `Problem`, with a segment for every number up to the last
// query's. `summary` is four int64 zeros, which become: the number of segments; the largest count;
// the bits of the largest absolute feature as a double; and 1 if the plan is void, because a batch
// descends or leaves [0, graph_limit), or a k is negative.
void knn_plan(Request request, View segments, View counts, View summary, Stream stream);

// Rows as the filter reads them: centred, scaled and rounded. All contiguous.
struct RoundedRows {
  View halves;  // float16 [steps of 32 features, rows, 32]
  View scales;  // float32 [rows, 2]: the value of one unit, and the squared norm.
  View norms;   // float64 [rows]: the exact norms, for the cosine distance only.
};

// Fills `x` and `y`, which are the same in a self-search. `centres` is float64 [graphs, width].
void knn_round(knn::Problem problem, View centres, RoundedRows x, RoundedRows y, Stream stream);

// Writes the edges of the queries from `first_query` on. Each has several lists, one for each part
// of its graph's points: `lists` is int64 [queries, parts, capacity, 2] and `sizes` is int32
// [queries, parts]. A list needs room for 2k + 96 points, or for 64 more than its graph has.
void knn_filter(knn::Problem problem, RoundedRows x, RoundedRows y, int64_t first_query, View lists,
                View sizes, Stream stream);

// Keys, int64 [points], whose order follows a space-filling curve through each graph.
void knn_curve(knn::Problem problem, View keys, Stream stream);

// Boxes around 32 successive points, around 32 of those, and so on, until a level has at most 32.
struct BoxTree {
  View order;        // int64 [points]: by their keys, and then by index.
  View coordinates;  // float64 [width, points], in that order.
  View bounds;       // float64 [width, boxes, 2]: low and high, for the levels from the leaves up.
  View firsts;       // int32 [boxes]: the smallest index in each box.
};

// Fills all of `tree` but its order, and writes the edges. Up to 8 features and 256 neighbours.
void knn_tree(knn::Problem problem, BoxTree tree, Stream stream);

}  // namespace hopgt::cuda
