// GATv2's score, att · leaky_relu(q + key). With one channel and att = 1 it is GAT's.
#include "cpu/sets/softmax/softmax.h"
#include "cpu/simd/select.h"

namespace hopgt {
namespace {

struct Additive {
  static constexpr bool kLearnsAtt = true, kEdgeInValues = false;

  template <class V, class T>
  static HOPGT_INLINE V term(V q, V key, V att, T slope) {
    const V x = q + key;
    return att * (x > 0 ? x : x * slope);
  }

  template <class V, class T>
  static HOPGT_INLINE TermGradients<V> gradients(V q, V key, V att, T slope, V dscore) {
    const V x = q + key, gated = x > 0 ? dscore : dscore * slope;
    return {gated, gated * att, gated * x};
  }

  // Blocks use relu(q + k) = max(k, -q) + q, which saves an operation but cancels where q is large.
  // Up to this size its error stays near that of the sum over channels.
  static constexpr float kMaxBlockQuery = 16;

  template <class V>
  static HOPGT_INLINE V left(V q, V) {
    return -q;
  }

  template <class V>
  static HOPGT_INLINE V row_term(V left, V att) {
    return -left * att;
  }

  template <class V>
  static HOPGT_INLINE V pair_term(V left, V key, V att) {
    return att * simd::max(left, key);
  }

  template <class V>
  static HOPGT_INLINE void add_pair(V left, V key, V dscore, V& by_row, V& by_column) {
    simd::add_where_greater(key, left, dscore, by_row, by_column);
  }

  template <class V>
  static HOPGT_INLINE V key_gradient(V by_column, V att) {
    return by_column * att;
  }
};

}  // namespace

const SetKernels kAdditiveKernels = kKernelsOf<Softmax<Additive>>;

}  // namespace hopgt
