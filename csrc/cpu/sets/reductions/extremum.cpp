// The maximum or minimum of each channel. The statistics count the members that tie for it, which
// share its gradient. A minimum is the maximum of the negated values until the set is finished.
#include <limits>

#include "cpu/sets/reductions/members.h"

namespace hopgt {
namespace {

int sign_of(const SetProblem& problem) { return problem.settings.policy == "min" ? -1 : 1; }

// A NaN wins, and stays.
template <class V>
HOPGT_INLINE void keep_larger(V value, V its_ties, V& best, V& ties) {
  ties = value > best ? its_ties : value == best ? ties + its_ties : ties;
  best = ((value > best) | (value != value)) ? value : best;
}

struct Extremum {
  template <class T>
  struct Reduction {
    explicit Reduction(const SetProblem& problem)
        : width(problem.inputs.v.shape[2]), sign(sign_of(problem)) {}

    void clear(State<T> first, int64_t sets) const {
      std::fill_n(first.z, sets * width, -std::numeric_limits<T>::infinity());
      std::fill_n(first.statistics, sets * width, T{0});
    }
    void merge(State<T> from, State<T> into) const {
      for (int64_t i = 0; i < width; ++i)
        keep_larger(from.z[i], from.statistics[i], into.z[i], into.statistics[i]);
    }
    void finish(State<T> state, bool is_empty) const {
      for (int64_t i = 0; i < width; ++i) state.z[i] = is_empty ? 0 : sign * state.z[i];
    }

    const int64_t width;
    const T sign;
  };

  template <class T>
  struct TileForward {
    TileForward(const SetProblem& problem, PartOutput<T, Reduction<T>>& output)
        : members(problem), output(output) {}

    void add(const Tile& tile) {
      output.clear_until(std::ranges::max(tile.segments(), {}, &Segment::set).set + 1);
      const auto compare = [&]<class V, int N>(Segment segment, int64_t channel,
                                               auto each) HOPGT_INLINED {
        using C = Chunk<V, N>;
        const State<T> state = output.state(segment.set);
        C best = C::load(state.z + channel), ties = C::load(state.statistics + channel);
        each([&, v = members.v.from(channel), sign = output.reduction.sign](Member<T> member)
                 HOPGT_INLINED {
                   for (int i = 0; i < N; ++i)
                     keep_larger(sign * member.weight * C::load(v[member.node], i), V{} + 1,
                                 best[i], ties[i]);
                 });
        best.store(state.z + channel), ties.store(state.statistics + channel);
      };
      members.for_each_chunk_of(tile, members.v, compare);
    }

    const Members<T> members;
    PartOutput<T, Reduction<T>>& output;
  };

  template <class T>
  struct TileBackward {
    TileBackward(const SetProblem& problem, PartGradients<T>& part)
        : members(problem), part(part) {}

    void add(const Tile& tile) {
      const Rows<T> z(part.saved.z), ties(part.saved.statistics), dz(part.saved.dz), dv(part.all.v);
      T* const dweight = part.all.weight.template at<T>();
      const auto spread = [&]<class V, int N>(Segment segment, int64_t channel,
                                              auto each) HOPGT_INLINED {
        using C = Chunk<V, N>;
        const C best = C::load(z[segment.set] + channel);
        C share = C::load(dz[segment.set] + channel), of_others;
        for (int i = 0; i < N; ++i) {
          share[i] /= C::load(ties[segment.set] + channel, i);
          of_others[i] = best[i] == best[i] ? V{} : best[i];  // Torch passes a NaN to every member.
        }
        each([&, v = members.v.from(channel),
              to = dv.from(channel)](Member<T> member) HOPGT_INLINED {
          C gradient;
          for (int i = 0; i < N; ++i)
            gradient[i] =
                member.weight * C::load(v[member.node], i) == best[i] ? share[i] : of_others[i];
          differentiate_member(member, gradient, v, to, dweight);
        });
      };
      members.for_each_chunk_of(tile, members.v, spread);
    }

    const Members<T> members;
    PartGradients<T>& part;
  };

  // A comparison has no dense product.
  using BlockForward = void;
  using BlockBackward = void;
  static std::vector<uint8_t> rows_for_blocks(const SetProblem&) { return {}; }
};

}  // namespace

const SetKernels kExtremumKernels = kKernelsOf<Extremum>;

}  // namespace hopgt
