#ifndef KVTIDE_REPLAY_STATISTICS_H_
#define KVTIDE_REPLAY_STATISTICS_H_

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace kvtide::replay {

// The mean of those samples that are defined.
class Mean {
 public:
  void Add(std::optional<double> sample) {
    sum_ += sample.value_or(0);
    count_ += sample.has_value() ? 1 : 0;
  }
  void Merge(const Mean& other) {
    sum_ += other.sum_;
    count_ += other.count_;
  }
  std::optional<double> value() const {
    return count_ > 0 ? std::optional(sum_ / count_) : std::nullopt;
  }

 private:
  double sum_ = 0;
  double count_ = 0;
};

// The norm of some errors, over the norm of what they are errors in.
struct RelativeError {
  void Merge(const RelativeError& other) {
    squared_error += other.squared_error;
    energy += other.energy;
  }
  double value() const {
    return energy > 0 ? std::sqrt(squared_error / energy) : 0;
  }

  double squared_error = 0;
  double energy = 0;
};

// Interpolates between the two nearest samples, of which there must be some.
double Quantile(std::vector<double> samples, double share);

struct Estimate {
  double mean = 0;
  double low = 0;
  double high = 0;
};

// The mean of one or more blocks, with a 95% percentile bootstrap interval.
Estimate Bootstrap(std::span<const double> blocks, uint64_t seed);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_STATISTICS_H_
