#ifndef KVTIDE_CACHEMGR_INTERNAL_BACKING_HEAD_RECALLER_H_
#define KVTIDE_CACHEMGR_INTERNAL_BACKING_HEAD_RECALLER_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "cachemgr/internal/sequence.h"
#include "kernels/recaller.h"

namespace kvtide::internal {

// For each KV head, a block of queries recalls at most this many windows.
int MostRecalls(int64_t tokens);
inline constexpr int kMostRecalls = 64;

// Chooses and reads the exact pages that one KV head wants in one step. The
// sequence must not change until Finish.
class HeadRecaller final : public kernels::Recaller {
 public:
  HeadRecaller(Sequence& sequence, int layer, int head);

  int size() const override { return static_cast<int>(indexed_.size()); }
  void View(int first, std::span<kernels::WindowView> views) const override;

  float least_share() const override { return least_share_; }
  int64_t RoomBytes(int tokens) const override;
  std::vector<kernels::RecalledWindow> Recall(const kernels::Wishes& wishes,
                                              std::byte* room) override;

  // Counts the recalls, once the step is attended.
  void Finish();

 private:
  struct Choice {
    float urge;  // Over 1 if it is worth recalling.
    const kernels::Wishes::Wish* wish;
    WindowId id;
    TokenRun run;
  };

  struct Granted {
    auto operator<=>(const Granted&) const = default;  // NOLINT

    int64_t position;
    int32_t index;
    int steady_queries;  // Those that gave it most of a head's attention.
  };

  std::vector<Choice> Rank(const kernels::Wishes& wishes) const;
  void ReadAhead(std::span<const Choice> ranked, int tokens) const;

  Sequence& sequence_;
  const int layer_;
  const int head_;
  const std::span<const WindowIndex::Entry> indexed_;
  float least_share_;
  std::mutex mutex_;  // Guards what follows.
  std::vector<Granted> granted_;
};

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_BACKING_HEAD_RECALLER_H_
