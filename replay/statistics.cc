#include "replay/statistics.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <vector>

namespace kvtide::replay {

double Quantile(std::vector<double> samples, double share) {
  std::sort(samples.begin(), samples.end());
  const double place = share * static_cast<double>(samples.size() - 1);
  const double below = std::floor(place);
  return std::lerp(samples[static_cast<size_t>(below)],
                   samples[static_cast<size_t>(std::ceil(place))],
                   place - below);
}

Estimate Bootstrap(std::span<const double> blocks, uint64_t seed) {
  constexpr int kResamples = 2000;
  const auto count = static_cast<double>(blocks.size());
  // The standard fixes this engine's numbers, but no distribution's.
  std::mt19937_64 random(seed);
  std::vector<double> means(kResamples);
  for (double& mean : means) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      mean += blocks[random() % blocks.size()] / count;
    }
  }
  return {std::accumulate(blocks.begin(), blocks.end(), 0.0) / count,
          Quantile(means, 0.025), Quantile(means, 0.975)};
}

}  // namespace kvtide::replay
