// What one server accepts. docs/sidecar.md states these.

#ifndef KVTIDE_SIDECAR_LIMITS_H_
#define KVTIDE_SIDECAR_LIMITS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace kvtide::server {

inline constexpr int kMaxMessageBytes = 256 << 20;
inline constexpr int kMaxSocketRequestBytes = 1 << 20;
inline constexpr int64_t kMaxRegionBytes = int64_t{1} << 30;
inline constexpr int kMaxSessions = 256;
inline constexpr int kMaxSequences = 4096;
inline constexpr int kMaxStreamsInSession = 4;
inline constexpr int kMaxEntries = 1024;
inline constexpr int64_t kMaxKvHeads = 16384;     // Over a sequence's layers.
inline constexpr int64_t kMaxStepRows = 1 << 22;  // Tokens times KV heads.
inline constexpr size_t kMaxNameBytes = 100;
inline constexpr int64_t kMaxTextBytes = 64 << 10;  // Of an option.
inline constexpr int64_t kMaxNoteBytes = 16 << 20;
inline constexpr int64_t kRetryBytes = 256 << 20;

inline absl::Status CheckAtMost(absl::string_view what, int64_t count,
                                int64_t most) {
  if (count <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(what, " is ", count, ", but the limit is ", most));
}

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
      if (quota_ != nullptr) quota_->taken_ -= amount_;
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

  // `unit` is what is counted, and `remedy` what to do when it runs out.
  Quota(int64_t limit, std::string unit, std::string remedy)
      : limit_(limit), unit_(std::move(unit)), remedy_(std::move(remedy)) {}

  int64_t limit() const { return limit_; }
  int64_t taken() const { return taken_; }

  absl::StatusOr<Share> Take(int64_t amount) {
    int64_t taken = taken_;
    do {
      if (amount > limit_ - taken) {
        return absl::ResourceExhaustedError(
            absl::StrCat("this needs ", amount, " ", unit_, ", but ", taken,
                         " of the ", limit_, " are taken; ", remedy_));
      }
    } while (!taken_.compare_exchange_weak(taken, taken + amount));
    Share share;
    share.quota_ = this;
    share.amount_ = amount;
    return share;
  }

 private:
  const int64_t limit_;
  const std::string unit_;
  const std::string remedy_;
  std::atomic<int64_t> taken_ = 0;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_LIMITS_H_
