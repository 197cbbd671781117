#include "cpu/searches/knn/preprocess.h"

#include <string_view>

namespace hopgt::knn {

std::vector<double> typical_point(const Graph& graph) {
  std::vector<double> centre(graph.problem.width);
  with_real_type(graph.problem.x.values, [&]<class Real>(Real) {
    const Real* rows[kCentreSamples];
    double factors[kCentreSamples];
    for (int sample = 0; sample < kCentreSamples; ++sample) {
      rows[sample] = graph.row<Real>(Side::kPoints, sampled_point(sample, graph.points));
      factors[sample] = graph.normalizer(Side::kPoints, sampled_point(sample, graph.points));
    }
    for (size_t f = 0; f < centre.size(); ++f) {
      centre[f] = typical_value([&](int sample) { return rows[sample][f] * factors[sample]; });
    }
  });
  return centre;
}

void drop_surplus_duplicates(const Graph& graph, std::vector<int32_t>& points) {
  const int64_t most = graph.most_neighbors() + 1;
  // A hash table that forgets on a collision, unless the row that it holds has recurred.
  struct Seen {
    size_t hash;
    int32_t point, copies;
  };
  std::vector<Seen> table(std::bit_ceil(points.size() / 8));
  with_real_type(graph.problem.x.values, [&]<class Real>(Real) {
    const auto bytes = [&](int32_t point) {
      return std::string_view(reinterpret_cast<const char*>(graph.row<Real>(Side::kPoints, point)),
                              graph.problem.width * sizeof(Real));
    };
    size_t kept = 0;
    for (const int32_t point : points) {
      const size_t hash = std::hash<std::string_view>{}(bytes(point));
      Seen& seen = table[hash & (table.size() - 1)];
      if (seen.copies > 0 && seen.hash == hash && bytes(seen.point) == bytes(point)) {
        if (++seen.copies > most) continue;
      } else if (seen.copies < 2) {
        seen = {hash, point, 1};
      }
      points[kept++] = point;
    }
    points.resize(kept);
  });
}

}  // namespace hopgt::knn
