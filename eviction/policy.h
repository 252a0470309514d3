// A policy decides which rung each window takes. It sees statistics and gives
// moves; it never touches a tensor, and knows formats only by name.

#ifndef KVTIDE_EVICTION_POLICY_H_
#define KVTIDE_EVICTION_POLICY_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtide::eviction {

// 0 is hot, and r > 0 is the layer's r-th warm coding.
using Rung = uint8_t;
inline constexpr Rung kHot = 0;
inline constexpr Rung kCold = 255;

struct Coding {
  bool operator==(const Coding&) const = default;

  std::string keys;
  std::string values;
};

// A living window of one KV head.
struct Window {
  int32_t index = 0;
  // The attention that it has drawn: the sum of p, and the sum of p^2 from the
  // queries that came two or more windows later.
  float mass = 0;
  float far_square = 0;
  // Known once the window is full.
  float key_variance = 0;
  float value_energy = 0;
  Rung rung = kHot;
  bool pinned = false;
  // Its first tokens that it lacks: truncation reopened it after its deletion.
  uint8_t skipped = 0;
  // Kept only with a backing store: it rises for each far query that gives the
  // window most of a head's attention, and falls for any other.
  uint8_t demand = 0;
};

inline constexpr int kMostDemand = 64;
// With this much, a window would be recalled at step after step.
inline constexpr int kSteadyDemand = 16;

// How positions fall into windows, which begin after the sinks.
struct Geometry {
  int64_t Start(int64_t window) const {
    return sink_tokens + window * window_tokens;
  }
  // Of the first `tokens` positions: the windows that are full, and those that
  // are at least begun.
  int32_t FullWindows(int64_t tokens) const {
    return static_cast<int32_t>(std::max<int64_t>(0, tokens - sink_tokens) /
                                window_tokens);
  }
  int32_t Windows(int64_t tokens) const {
    return FullWindows(tokens + window_tokens - 1);
  }
  int32_t RecentWindows() const {
    return (recent_tokens + window_tokens - 1) / window_tokens;
  }

  int window_tokens = 0;
  int sink_tokens = 0;
  int recent_tokens = 0;
};

struct LayerShape {
  int query_heads = 0;
  int kv_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
};

// The size of one token in a dense 16-bit cache.
inline int64_t DenseTokenBytes(const LayerShape& shape) {
  return int64_t{2} * shape.kv_heads * (shape.key_dim + shape.value_dim);
}

// Multiply the errors that a policy expects in one KV head.
struct ErrorWeights {
  float keys = 1;
  float values = 1;
  float deletion = 1;
};

struct PolicyOptions {
  std::vector<LayerShape> layers;
  Geometry geometry;
  std::string kv_types;
  // By layer and head; or none.
  std::vector<std::vector<ErrorWeights>> weights;
  // Likewise: how sharply a probe has seen each head look things up.
  std::vector<std::vector<float>> lookups;
  std::vector<int> latent_layers;  // Those whose values enter the logits too.
};

struct LayerState {
  int64_t tokens = 0;
  std::vector<std::span<const Window>> heads;  // Each in order of index.
  std::span<const int64_t> rung_bytes;         // What a window costs on a rung.
  // Whether a backing store has a window's exact page, or will take it. Empty
  // if there is no store.
  std::function<bool(int head, const Window& window)> backed;
  // Whether such a window, if it is deleted, goes to the store's index, where
  // it is still found and recalled.
  bool indexed = false;
  // The model's layers that attend these windows. All are observed as this one.
  int readers = 1;
};

// What one step showed of one KV head, beyond its windows' own statistics.
struct HeadEvidence {
  int64_t queries = 0;
  double query_energy = 0;   // Sum over the queries of the squared norm.
  double latent_energy = 0;  // The same for their part that meets a latent.
  // By floor(log2(age in windows)): the sum of p^2, and the number of
  // (query, window) pairs behind it.
  std::span<const double> square_by_age;
  std::span<const double> pairs_by_age;
  // The windows that became full, and the sum of their value energies.
  int64_t filled_windows = 0;
  double value_energy = 0;
  // Sum over the queries of (their sum of p^2 on distant windows) ^ 4.
  double lookup_fourth = 0;
};

// One layer has grown from `tokens_before` to `tokens`. Its new windows are
// already listed, as hot. When a pin or a new budget needs room, none has.
struct Step {
  int layer = 0;
  int64_t tokens_before = 0;
  int64_t tokens = 0;
  int64_t shortfall_bytes = 0;  // What must be freed.
};

struct Move {
  int layer = 0;
  int head = 0;
  int slot = 0;  // The window's place in LayerState::heads[head].
  Rung rung = kHot;
};

// The windows of a head that routing leaves, beyond the recent and the pinned.
struct Slots {
  int64_t hot = 0;
  int64_t warm = 0;
};

// The state of a policy for one sequence. Its decisions depend only on the
// calls made to it, and ties break by index.
class Policy {
 public:
  explicit Policy(const Geometry& geometry) : geometry_(geometry) {}
  virtual ~Policy() = default;

  virtual std::unique_ptr<Policy> Clone() const = 0;

  // The codings of rungs 1, 2, ... of a layer.
  virtual std::vector<Coding> WarmRungs(int /*layer*/) const { return {}; }

  // With `tokens` seen, windows from this one on are not moved. By default they
  // are the window being filled and the recent tokens before it.
  virtual int32_t FirstRecent(int64_t tokens) const {
    return std::max(0,
                    geometry_.FullWindows(tokens) - geometry_.RecentWindows());
  }

  // With a backing store: a window on this rung is read back, and attended
  // exactly, when a query head gives it more than this share of its attention.
  // kCold stands for the store's index, and has the least share.
  virtual float RecallShare(Rung rung) const {
    return rung == kCold ? 0.01F : 0.03F;
  }

  virtual void Observe(int /*layer*/, int /*head*/,
                       const HeadEvidence& /*evidence*/) {}

  // Called once for every step: whether to route now.
  virtual bool Due(const Step& step) { return step.shortfall_bytes > 0; }

  // At most one move for each window, and none for a pinned or recent one.
  // With Accounting::kMakesRoom it frees at most a window beyond the shortfall;
  // with a backing store, it may free as much again, to promote.
  virtual std::vector<Move> Route(std::span<const LayerState> layers,
                                  const Step& step) = 0;

  virtual void SetBudget(int64_t /*bytes*/) {}
  // For Accounting::kSlots.
  virtual Slots SlotsOf(int /*layer*/) const { return {}; }

  // Shows every number that the policy has learnt, to be saved or replaced.
  // Those of one name make a list. A number that a snapshot lacks stays as it
  // is in a new policy, so a name is never given another meaning.
  using VisitCount = absl::FunctionRef<void(absl::string_view, int64_t&)>;
  using VisitSum = absl::FunctionRef<void(absl::string_view, double&)>;
  virtual void VisitState(VisitCount /*count*/, VisitSum /*sum*/) {}

  // What the budget is charged for the policy's state. Constant.
  virtual int64_t state_bytes() const = 0;

 protected:
  const Geometry& geometry() const { return geometry_; }

  // The windows of a head that are not recent; a slot is a place among them.
  std::span<const Window> Older(const LayerState& layer, int head) const {
    std::span<const Window> windows = layer.heads[head];
    const int32_t recent = FirstRecent(layer.tokens);
    while (!windows.empty() && windows.back().index >= recent) {
      windows = windows.first(windows.size() - 1);
    }
    return windows;
  }

  // Calls `visit(slot, window)` for the windows of a head that may be moved.
  template <typename Visit>
  void ForEachMovable(const LayerState& layer, int head, Visit visit) const {
    const std::span<const Window> windows = Older(layer, head);
    for (int slot = 0; slot < std::ssize(windows); ++slot) {
      if (!windows[slot].pinned) visit(slot, windows[slot]);
    }
  }

 private:
  Geometry geometry_;
};

enum class Accounting : uint8_t {
  // The budget is hard, and Route frees whatever shortfall it is given.
  kMakesRoom,
  // The budget is hard, and every window ends on rung 1: running out is an
  // error.
  kKeepsAll,
  // The budget only sets slot counts, as in the QEvict paper. A promoted window
  // keeps its codes.
  kSlots,
};

using MadePolicy = absl::StatusOr<std::unique_ptr<Policy>>;
using PolicyFactory = MadePolicy(const PolicyOptions& options);

struct PolicyKind {
  const char* name;
  int window_tokens;
  int default_sink_tokens;
  Accounting accounting;
  bool takes_backing_and_profile;
  PolicyFactory* make;
};

std::span<const PolicyKind> PolicyKinds();
absl::StatusOr<const PolicyKind*> PolicyNamed(absl::string_view name);

}  // namespace kvtide::eviction

#endif  // KVTIDE_EVICTION_POLICY_H_
