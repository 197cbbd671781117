// The scaled dot product, att · q · key, where att holds the scale in every channel.
#include "cpu/sets/softmax/softmax.h"

namespace hopgt {
namespace {

struct Dot {
  static constexpr bool kLearnsAtt = false;
  static constexpr bool kEdgeInValues = true;  // Whether an edge's embedding is added to v too.

  // These two serve tiles.
  template <class V, class T>
  static HOPGT_INLINE V term(V q, V key, V att, T) {
    return (att * q) * key;
  }

  template <class V, class T>
  static HOPGT_INLINE TermGradients<V> gradients(V q, V key, V att, T, V dscore) {
    return {dscore * key, dscore * (att * q), V{}};
  }

  // The rest serves blocks, which keep `left` for each row. A term is its row's plus its pair's.
  static constexpr float kMaxBlockQuery = 1e18f;

  template <class V>
  static HOPGT_INLINE V left(V q, V att) {
    return att * q;
  }

  template <class V>
  static HOPGT_INLINE V row_term(V, V) {
    return V{};
  }

  template <class V>
  static HOPGT_INLINE V pair_term(V left, V key, V) {
    return left * key;
  }

  // The gradient of q is att · by_row, and that of k is key_gradient(by_column).
  template <class V>
  static HOPGT_INLINE void add_pair(V left, V key, V dscore, V& by_row, V& by_column) {
    by_row += dscore * key, by_column += dscore * left;
  }

  template <class V>
  static HOPGT_INLINE V key_gradient(V by_column, V) {
    return by_column;
  }
};

}  // namespace

const SetKernels kDotKernels = kKernelsOf<Softmax<Dot>>;

}  // namespace hopgt
