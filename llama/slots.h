#ifndef KVTIDE_LLAMA_SLOTS_H_
#define KVTIDE_LLAMA_SLOTS_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "c/kvtide.h"
#include "llama/team.h"

namespace kvtide::llama {

struct FreeHandle {
  void operator()(kvtide_pool* pool) const { kvtide_pool_free(pool); }
  void operator()(kvtide_cache* cache) const { kvtide_cache_free(cache); }
  void operator()(kvtide_snapshot* saved) const { kvtide_snapshot_free(saved); }
};
template <typename Handle>
using Owned = std::unique_ptr<Handle, FreeHandle>;

kvtide_stats StatsOf(const kvtide_cache* cache);
absl::StatusOr<Owned<kvtide_cache>> Fork(const kvtide_cache* cache);

// The layers that kvtide serves.
struct Model {
  std::vector<kvtide_layer> layers;
  // Of each in the model, if they are only some of its layers.
  std::vector<int32_t> numbers;
  int64_t cells = 0;  // The tokens that llama.cpp lets a slot hold.
};

// A cache for each of llama.cpp's sequences, which it calls streams or slots.
// llama.cpp does not say when it drops tokens: the next step just begins
// sooner.
class Slots {
 public:
  // Stops the program if the settings do not suit the model.
  Slots(Model model, int count);
  ~Slots();

  const Model& model() const { return model_; }
  const kvtide_pool* pool() const { return pool_.get(); }
  int64_t budget_bytes() const { return limits_.budget_bytes; }
  void UseThreads(int threads);

  // An empty cache, with the limits that `limits` has, or else the settings'.
  absl::StatusOr<Owned<kvtide_cache>> NewCache(
      const kvtide_stats* limits = nullptr) const;

  // Gives the slot's cache with exactly `start` tokens, for a step's layers.
  absl::StatusOr<kvtide_cache*> BeginStep(int slot, int64_t start,
                                          int64_t tokens);
  void EndStep(int slot);

  // A fork of the slot's first tokens.
  absl::StatusOr<Owned<kvtide_cache>> Prefix(int slot, int64_t tokens) const;
  void Copy(int from, int to);
  // If `cache` is an error, so is any step but one that begins the slot anew.
  void Replace(int slot, absl::StatusOr<Owned<kvtide_cache>> cache);
  void Clear();

 private:
  struct Slot {
    absl::Status Has(int64_t tokens) const;

    absl::StatusOr<Owned<kvtide_cache>> cache = Owned<kvtide_cache>();
    int64_t whole = 0;     // The tokens of every layer.
    int64_t furthest = 0;  // The most that any layer may have.
  };

  const Model model_;
  Team team_;
  Owned<kvtide_pool> pool_;
  kvtide_stats limits_ = KVTIDE_STATS_INIT;
  std::vector<Slot> slots_;
  int64_t attended_ = 0;
};

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_SLOTS_H_
