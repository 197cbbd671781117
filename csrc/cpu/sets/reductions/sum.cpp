// The sum and the mean of the members' values, each times its edge's weight.
#include "cpu/sets/reductions/members.h"
#include "cpu/sets/traversal/blocks.h"

namespace hopgt {
namespace {

// What a set's sum is divided by.
class Divisor {
 public:
  explicit Divisor(const SetProblem& problem)
      : counts_(problem.settings.policy == "mean" ? problem.sets.counts.at<int64_t>() : nullptr) {}

  template <class V, int N>
  HOPGT_INLINE Chunk<V, N> apply(Chunk<V, N> chunk, int64_t set) const {
    for (int i = 0; counts_ && i < N; ++i) chunk[i] /= static_cast<simd::Scalar<V>>(counts_[set]);
    return chunk;
  }

 private:
  const int64_t* const counts_;
};

struct Sum {
  template <class T>
  struct Reduction {
    explicit Reduction(const SetProblem& problem) : width(problem.inputs.v.shape[2]) {}

    void clear(State<T> first, int64_t sets) const { std::fill_n(first.z, sets * width, T{0}); }
    void merge(State<T> from, State<T> into) const {
      std::transform(from.z, from.z + width, into.z, into.z, std::plus{});
    }
    void finish(State<T>, bool) const {}

    const int64_t width;
  };

  template <class T>
  struct TileForward {
    TileForward(const SetProblem& problem, PartOutput<T, Reduction<T>>& output)
        : members(problem), divisor(problem), output(output) {}

    void add(const Tile& tile) {
      output.clear_until(std::ranges::max(tile.segments(), {}, &Segment::set).set + 1);
      const auto sum_up = [&]<class V, int N>(Segment segment, int64_t channel,
                                              auto each) HOPGT_INLINED {
        const Rows<T> v = members.v.from(channel);
        Chunk<V, N> sum = {};
        each([&](Member<T> member) HOPGT_INLINED {
          for (int i = 0; i < N; ++i) sum[i] += member.weight * sum.load(v[member.node], i);
        });
        divisor.apply(sum, segment.set).add_to(output.state(segment.set).z + channel);
      };
      members.for_each_chunk_of(tile, members.v, sum_up);
    }

    const Members<T> members;
    const Divisor divisor;
    PartOutput<T, Reduction<T>>& output;
  };

  template <class T>
  struct TileBackward {
    TileBackward(const SetProblem& problem, PartGradients<T>& part)
        : members(problem), divisor(problem), part(part) {}

    void add(const Tile& tile) {
      const Rows<T> dz(part.saved.dz), dv(part.all.v);
      T* const dweight = part.all.weight.template at<T>();
      const auto spread = [&]<class V, int N>(Segment segment, int64_t channel,
                                              auto each) HOPGT_INLINED {
        const auto gradient =
            divisor.apply(Chunk<V, N>::load(dz[segment.set] + channel), segment.set);
        each([&, v = members.v.from(channel), to = dv.from(channel)](Member<T> member)
                 HOPGT_INLINED { differentiate_member(member, gradient, v, to, dweight); });
      };
      members.for_each_chunk_of(tile, dv, spread);
    }

    const Members<T> members;
    const Divisor divisor;
    PartGradients<T>& part;
  };

  // A block is a product with its matrix of zeros and ones. Thin rows visit their members.
  struct Mask {
    void assign(blocks::FullRows batch) {
      for (int row = 0; row < batch.size(); ++row) {
        for (int column = 0; column < blocks::kColumns; column += blocks::kLanes) {
          const auto is_member = blocks::is_member(batch.rows[row], column);
          simd::store(values + batch.start(row) + column,
                      is_member ? blocks::Vector{} + 1 : blocks::Vector{});
        }
      }
    }

    static HOPGT_INLINE void for_each_member(const BlockRow& row, auto visit) {
      for (uint64_t bits = row.members; bits; bits &= bits - 1) visit(std::countr_zero(bits));
    }

    // `product` reads a few rows past the last.
    alignas(64) float values[(blocks::kRows + 8) * blocks::kColumns] = {};
  };

  static constexpr auto kTimes = [](int64_t, float a, auto b) { return a * b; };

  struct BlockForward {
    BlockForward(const SetProblem& problem, PartOutput<float, Reduction<float>>& output)
        : v(problem.inputs.v), divisor(problem), output(output) {}

    bool add(const Block& block) {
      if (!blocks::is_finite(v, block)) return false;
      output.clear_until(block.last_set + 1);
      const Rows<float> columns(v.at<float>(block.first_column), v.stride[0]);
      const auto finish = [&](int64_t set, int64_t channel, auto sum) HOPGT_INLINED {
        divisor.apply(sum, set).add_to(output.state(set).z + channel);
      };
      blocks::for_each_batch(block, [&](blocks::FullRows batch) {
        mask.assign(batch);
        for_each_chunk<float, blocks::kVectors>(
            v.shape[2], [&]<class V, int N>(int64_t channel) HOPGT_APART {
              product(
                  batch.size(), blocks::kColumns,
                  [values = mask.values](int row, int64_t column) {
                    return values[row * blocks::kColumns + column];
                  },
                  columns, channel, Chunk<V, N>{}, kTimes,
                  [&](int row, int64_t channel, Chunk<V, N> sum) {
                    finish(batch.rows[row].set, channel, sum);
                  });
            });
      });
      for_each_chunk<float, 4>(v.shape[2], [&]<class V, int N>(int64_t channel) HOPGT_APART {
        for (const BlockRow& row : block.thin) {
          Chunk<V, N> sum = {};
          Mask::for_each_member(row, [&](int column) HOPGT_INLINED {
            for (int i = 0; i < N; ++i) sum[i] += sum.load(columns[column] + channel, i);
          });
          finish(row.set, channel, sum);
        }
      });
      return true;
    }

    const View& v;
    const Divisor divisor;
    PartOutput<float, Reduction<float>>& output;
    Mask mask;
  };

  struct BlockBackward {
    BlockBackward(const SetProblem& problem, PartGradients<float>& part)
        : width(problem.inputs.v.shape[2]),
          divisor(problem),
          part(part),
          shares(blocks::kRows, width) {}

    bool add(const Block& block) {
      const Rows<float> dz(part.saved.dz), dv(part.all.v.at<float>(block.first_column), width);
      const auto share = [&]<class C>(const BlockRow& row, int64_t channel, C) HOPGT_INLINED {
        return divisor.apply(C::load(dz[row.set] + channel), row.set);
      };
      blocks::for_each_batch(block, [&](blocks::FullRows batch) {
        mask.assign(batch);
        for_each_chunk<float, blocks::kVectors>(
            width, [&]<class V, int N>(int64_t channel) HOPGT_APART {
              for (int row = 0; row < batch.size(); ++row)
                share(batch.rows[row], channel, Chunk<V, N>{}).store(shares[row] + channel);
              product(
                  blocks::kColumns, batch.size(),
                  [values = mask.values](int column, int64_t row) {
                    return values[row * blocks::kColumns + column];
                  },
                  shares, channel, Chunk<V, N>{}, kTimes,
                  [dv](int column, int64_t channel, Chunk<V, N> sum) {
                    sum.add_to(dv[column] + channel);
                  });
            });
      });
      for_each_chunk<float, 4>(width, [&]<class V, int N>(int64_t channel) HOPGT_APART {
        for (const BlockRow& row : block.thin) {
          const Chunk<V, N> gradient = share(row, channel, Chunk<V, N>{});
          Mask::for_each_member(
              row, [&](int column) HOPGT_INLINED { gradient.add_to(dv[column] + channel); });
        }
      });
      return true;
    }

    const int64_t width;
    const Divisor divisor;
    PartGradients<float>& part;
    blocks::Matrix shares;
    Mask mask;
  };

  static std::vector<uint8_t> rows_for_blocks(const SetProblem& problem) {
    return std::vector<uint8_t>(problem.sets.counts.shape[0], true);
  }
};

}  // namespace

const SetKernels kSumKernels = kKernelsOf<Sum>;

}  // namespace hopgt
