// The softmax-weighted sum, as a policy of the traversal. With p the weight of a pair and f its
// dropout factor, dv += p f dz and dscore = p dz · (f v - z).
//
// A pair's score is the sum over channels of Score::term(q, key, att, slope), where the key is k
// plus the edge's embedding. scores/dot.cpp shows all that a `Score` defines.
#pragma once

#include "cpu/sets/softmax/block_backward.h"
#include "cpu/sets/softmax/block_forward.h"
#include "cpu/sets/softmax/tile_backward.h"
#include "cpu/sets/softmax/tile_forward.h"
#include "cpu/sets/traversal/backward.h"

namespace hopgt {

template <class Score>
struct Softmax {
  template <class T>
  using Reduction = OnlineSoftmax<T>;
  template <class T>
  using TileForward = hopgt::TileForward<T, Score>;
  template <class T>
  using TileBackward = hopgt::TileBackward<T, Score>;
  using BlockForward = blocks::Forward<Score>;
  using BlockBackward = blocks::Backward<Score>;

  // Those whose query, with any type embedding, is within the score's limit.
  static std::vector<uint8_t> rows_for_blocks(const SetProblem& problem) {
    const SetInputs& in = problem.inputs;
    if (!(problem.settings.negative_slope >= 0 && problem.settings.negative_slope <= 1)) return {};
    float room = Score::kMaxBlockQuery;
    for (const float e : std::span(in.type_emb.at<float>(), in.type_emb.numel())) {
      room = std::min(room, Score::kMaxBlockQuery - std::abs(e));
      if (std::isnan(e)) return {};
    }
    std::vector<uint8_t> small(in.q.shape[0]);
    for (size_t row = 0; row < small.size(); ++row) {
      int outside = 0;
      for (const float q : std::span(in.q.at<float>(row), in.att.numel()))
        outside |= !(std::abs(q) <= room);
      small[row] = !outside;
    }
    return small;
  }
};

}  // namespace hopgt
