#ifndef KVTIDE_EVICTION_RUNG_CHOOSER_H_
#define KVTIDE_EVICTION_RUNG_CHOOSER_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "eviction/ladder.h"
#include "eviction/policy.h"

namespace kvtide::eviction {

// One routing of the adaptive policy. It trades error for bytes, cheapest
// first; a *price* is an error for each byte.
class RungChooser {
 public:
  RungChooser(std::span<const LayerState> layers,
              std::vector<Candidate> candidates);

  // Demotes until `bytes` are free in all, at no more than `price` for each.
  // Tells whether it got there.
  bool Free(int64_t bytes, double price = kAnyPrice);

  // Raises the windows that gain the most, while `reserve` bytes stay free. It
  // spends about as many again at the most, which bounds a routing's reads.
  void Promote(int64_t reserve);

  std::vector<Move> Moves() const;

 private:
  static constexpr double kAnyPrice = std::numeric_limits<double>::infinity();

  struct Change {
    auto operator<=>(const Change&) const = default;  // NOLINT

    double price;  // Paid by a demotion, or earned by a promotion.
    int candidate;
    int rung;
  };

  int64_t BytesAt(const Candidate& c, int rung) const {
    return rung == kDeleted ? 0 : layers_[c.layer].rung_bytes[rung];
  }
  void Apply(const Change& change);
  Change NextDemotion(int id) const;
  std::optional<Change> BestPromotion(int id, double price) const;

  const std::span<const LayerState> layers_;
  std::vector<Candidate> candidates_;
  std::vector<Change> heap_;  // Each candidate's next demotion.
  int64_t freed_ = 0;
};

}  // namespace kvtide::eviction

#endif  // KVTIDE_EVICTION_RUNG_CHOOSER_H_
