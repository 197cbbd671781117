#include "cpu/searches/knn/preprocess.h"

#include <string_view>

namespace hopgt::knn {
namespace {

double squared_gap(const std::vector<double>& a, const std::vector<double>& b) {
  Doubles sums = {};
  size_t f = 0;
  for (; f + kDoubles <= a.size(); f += kDoubles) {
    const Doubles gap = load<Doubles>(&a[f]) - load<Doubles>(&b[f]);
    sums += gap * gap;
  }
  double sum = simd::reduce_sum(sums);
  for (; f < a.size(); ++f) sum += (a[f] - b[f]) * (a[f] - b[f]);
  return sum;
}

}  // namespace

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

std::vector<Cluster> far_clusters(const Graph& graph, const std::vector<double>& centre) {
  // With more clusters, measuring each one exactly is as fast as a search for each.
  constexpr int kSamples = 96, kMostClusters = 20;
  // Below this ratio of squared distances, the margin is narrow enough as it is.
  constexpr double kFar = 50 * 50;
  std::vector<Cluster> clusters;
  std::vector<double> position(centre.size());
  const auto nearest_cluster = [&](int64_t query) {
    graph.position(Side::kQueries, query, position.data());
    Neighbor best = {kInfinity<double>, 0};
    for (int64_t i = 0; i < std::ssize(clusters); ++i) {
      best = std::min(best, Neighbor{squared_gap(position, clusters[i].centre), i});
    }
    return best;
  };
  clusters.push_back({centre, {}});
  double spread = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    graph.position(Side::kQueries, sample * graph.queries / kSamples, position.data());
    spread += squared_gap(position, centre) / kSamples;
  }
  for (int sample = 0; sample < kSamples; ++sample) {
    if (nearest_cluster(sample * graph.queries / kSamples).distance * kFar <= spread) continue;
    if (std::ssize(clusters) > kMostClusters) return {};
    clusters.push_back({position, {}});
  }
  if (clusters.size() == 1) return {};
  for (int32_t query = 0; query < graph.queries; ++query) {
    clusters[nearest_cluster(query).index].queries.push_back(query);
  }
  std::erase_if(clusters, [](const Cluster& cluster) { return cluster.queries.empty(); });
  return clusters;
}

void put_nearest_first(const Graph& graph, int64_t query, int64_t count,
                       std::vector<int32_t>& points) {
  const int64_t size = points.size();
  std::vector<double> distances(round_up(size, kDoubles));
  graph.measure(query, points.data(), size, distances.data());
  std::vector<Neighbor> order(size);
  for (int64_t i = 0; i < size; ++i) order[i] = {distances[i], points[i]};
  std::nth_element(order.begin(), order.begin() + std::min(count, size), order.end());
  for (int64_t i = 0; i < size; ++i) points[i] = static_cast<int32_t>(order[i].index);
}

}  // namespace hopgt::knn
