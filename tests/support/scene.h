// One KV head's pages and queries, and what attention over them must give.

#ifndef KVTIDE_TESTS_SUPPORT_SCENE_H_
#define KVTIDE_TESTS_SUPPORT_SCENE_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/attention.h"
#include "kernels/rope.h"
#include "tests/support/pages.h"
#include "tests/support/rig.h"
#include "tests/support/rows.h"

namespace kvtide::test {

using kernels::Format;

inline const std::vector<Format> kAllFormats = {
    Format::kF16,   Format::kBF16,  Format::kF32, Format::kTide8,
    Format::kTide4, Format::kTide2, Format::kInt2};

// For arithmetic in floats: sums of some thousand terms, each good to 2^-24.
inline constexpr double kFloatTolerance = 2e-5;

struct Scene {
  int group = 4;
  int key_dim = 64;
  int value_dim = 64;
  int queries = 1;
  int windows = 9;  // Every fifth is missing, and a partly filled one follows.
  std::vector<Format> formats = {Format::kF16};
  float soft_cap = 0;
  int64_t sliding_window = 0;
  std::vector<float> sink_logits;
  // That of the queries, the sinks and the newest tokens; by default, a
  // mixture.
  std::optional<Format> hot;
  // Powers of two that multiply the keys and divide the queries, and that
  // multiply the values.
  float key_size = 1;
  float value_size = 1;
  int attention_chunk = 0;
  bool latent = false;
};

struct Tolerances {
  double output;
  double statistics;
};

class Head {
 public:
  struct Result {
    bool operator==(const Result& other) const;

    Rows output;
    kernels::HeadReport report;
  };

  explicit Head(const Scene& scene);

  Result Blank() const;
  kernels::HeadJob Job(Result& result) const;

  // For kernels that round queries and weights to 8 bits on narrow pages. A
  // query's rounding error is at most 4 sigma / 127 / sqrt(12) = 0.9% of it,
  // and the logits have a deviation of 1.5.
  double RoundedTolerance() const;

  // Compares with dense attention in doubles, over the very rows that the pages
  // decode to.
  absl::Status Check(const Result& result, double tolerance) const;
  // A device tells no peaks, and gives the first part of a window all its mass.
  absl::Status CheckDevice(const Result& result, Tolerances tolerances) const;

 private:
  void Add(int64_t position, int tokens, Format keys, Format values);
  bool MeetsLatent(size_t channel) const {
    return scene_.latent && std::cmp_less(channel, scene_.value_dim);
  }
  Result Expected() const;
  absl::Status Compare(const Result& result, const Result& expected,
                       Tolerances tolerances) const;
  void AddWeights(const std::vector<double>& weights, int64_t position,
                  kernels::HeadReport& report) const;

  Scene scene_;
  Random random_{7};
  LayerOptions layer_;
  kernels::Rope rope_{std::vector<float>{0.7F, 0.03F, 0.001F}};
  kernels::AttentionSpec spec_;
  Rows queries_;
  int64_t position_ = 0;
  std::deque<OwnedPage> pages_;
  ViewList list_;
  KeptRows rows_;
};

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_SCENE_H_
