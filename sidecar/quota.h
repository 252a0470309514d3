#ifndef KVTIDE_SIDECAR_QUOTA_H_
#define KVTIDE_SIDECAR_QUOTA_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace kvtide::server {

// Something of which there is only so much. Thread-safe.
class Quota {
 public:
  // A part of it, which goes back when this is destroyed.
  class Share {
   public:
    Share() = default;
    Share(Share&& other) noexcept { *this = std::move(other); }
    Share& operator=(Share&& other) noexcept {
      std::swap(quota_, other.quota_);
      std::swap(amount_, other.amount_);
      return *this;
    }
    ~Share() {
      for (Quota* q = quota_; q != nullptr; q = q->whole_) q->taken_ -= amount_;
    }

    int64_t amount() const { return amount_; }
    // Takes in another share of the same quota, and keeps at most `amount`.
    void Adjust(Share more, int64_t amount) {
      const int64_t both = amount_ + more.amount_;
      amount_ = std::min(amount, both);
      more.amount_ = both - amount_;
    }

   private:
    friend class Quota;

    Quota* quota_ = nullptr;
    int64_t amount_ = 0;
  };

  // `unit` is what is counted, and `remedy` what to do when it runs out. What
  // is taken from this is also taken from `whole`, if there is one.
  Quota(int64_t limit, std::string unit, std::string remedy,
        Quota* whole = nullptr)
      : limit_(limit),
        unit_(std::move(unit)),
        remedy_(std::move(remedy)),
        whole_(whole) {}

  int64_t limit() const { return limit_; }
  int64_t taken() const { return taken_; }

  absl::StatusOr<Share> Take(int64_t amount) {
    for (Quota* q = this; q != nullptr; q = q->whole_) {
      if (absl::Status refusal = q->Count(amount); !refusal.ok()) {
        for (Quota* part = this; part != q; part = part->whole_)
          part->taken_ -= amount;
        return refusal;
      }
    }
    Share share;
    share.quota_ = this;
    share.amount_ = amount;
    return share;
  }

 private:
  absl::Status Count(int64_t amount) {
    int64_t taken = taken_;
    do {
      if (amount > limit_ - taken) {
        return absl::ResourceExhaustedError(
            absl::StrCat("this needs ", amount, " ", unit_, ", but ", taken,
                         " of the ", limit_, " are taken; ", remedy_));
      }
    } while (!taken_.compare_exchange_weak(taken, taken + amount));
    return absl::OkStatus();
  }

  const int64_t limit_;
  const std::string unit_;
  const std::string remedy_;
  Quota* const whole_;
  std::atomic<int64_t> taken_ = 0;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_QUOTA_H_
