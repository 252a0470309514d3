#ifndef KVTIDE_CACHEMGR_OPTIONS_H_
#define KVTIDE_CACHEMGR_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/profile.h"
#include "kernels/tokens.h"

namespace kvtide {

inline constexpr int kMaxLayers = 1024;
// Of a query, key or value: within it, no sum of squares overflows a float.
inline constexpr float kMaxMagnitude = 1e12F;

inline constexpr char kMemoryBacking[] = "memory";

// "f16", "bf16" or "f32".
std::string DTypeName(DType dtype);
// Also reads "float16" and the like, in any letter case. `field` names the
// option in errors.
absl::StatusOr<DType> DTypeNamed(absl::string_view field,
                                 absl::string_view name);

// One attention layer.
struct LayerOptions {
  bool operator==(const LayerOptions&) const = default;

  // The size of a query. A latent layer must have its value_dim filled in.
  int query_dim() const { return head_dim + (latent ? value_dim : 0); }

  int query_heads = 0;  // A multiple of kv_heads.
  int kv_heads = 0;
  int head_dim = 0;   // Of keys; at most 512.
  int value_dim = 0;  // 0 means head_dim.
  // Multiplies the logits. 0 means 1 / sqrt(query_dim()).
  float scale = 0;
  // Logits become soft_cap * tanh(logit / soft_cap). 0 for none.
  float soft_cap = 0;
  // A query sees this many tokens, itself included. 0 for all.
  int64_t sliding_window = 0;
  // One learned logit for each query head, which joins the softmax and has no
  // value. Empty for none.
  std::vector<float> sink_logits;
  // The keys' RoPE, in radians a position: n frequencies turn channels i and
  // i + n together. Only the int2 format uses it, to code keys as they were
  // before RoPE; without it, int2 codes them as they are.
  std::vector<float> rope_frequencies;
  // Positions fall into chunks of this size, and a query sees only its own. 0
  // for none.
  int64_t attention_chunk = 0;
  // Latent attention, in the absorbed form: a value is the latent, and a key is
  // the rotary part. A query's first value_dim channels meet the value, and its
  // other head_dim the key.
  bool latent = false;
  // An earlier layer whose keys and values this one attends, in place of any of
  // its own. The two may differ only in sink_logits. A step gives all such
  // layers the same fresh rows, in order, and the last of them stores those.
  std::optional<int> shares_layer;
};

struct CacheOptions {
  std::vector<LayerOptions> layers;
  // A size such as "64MiB" (see size.h); a percentage such as "10%" of a 16-bit
  // cache of max_tokens, as docs/api.md counts it; or "lossless", which keeps
  // max_tokens hot. 100% does not, as the budget also covers bookkeeping.
  std::string budget;
  int64_t max_tokens = 0;  // Only sizes the budget; it limits nothing.
  // adaptive, qevict, evict, recent or fixed.
  std::string policy = "adaptive";
  DType hot_dtype = DType::kF16;
  // The first tokens, which stay hot. By default 4, or 5 for qevict and evict.
  std::optional<int> sink_tokens;
  // The newest tokens, which stay hot.
  int recent_tokens = 32;
  // For the fixed policy: a format for each layer, as in "tide8,tide4/tide2",
  // where K/V splits keys and values. The last entry covers the remaining
  // layers. By default the profile's, or else "tide4".
  std::string kv_types;
  // Any text that tells the model from others. Snapshots carry it.
  std::string model_id;
  // For adaptive and fixed: where warm windows keep their exact pages, to be
  // read back when they are wanted. kMemoryBacking, a directory, or empty for
  // nowhere.
  std::string backing;
  // The most that those pages take, apart from the budget and written like it.
  // By default 16 times the budget.
  std::string backing_limit;
  // For adaptive and fixed.
  std::optional<Profile> profile;
  // Simulated noise in nvm4 pages, as in "storage=3%,seed=1". The other names
  // are conductance, accumulation and dac_bits.
  std::string nvm_noise;
  // Sliding layers keep this many tokens that have slid out of their window,
  // beyond recent_tokens, so that truncation can go back that far.
  int64_t rewind_tokens = 0;
};

struct PoolOptions {
  enum class Memory : uint8_t {
    kOwn,     // The pool maps extents as it needs them.
    kCaller,  // It uses only what AddExtents gives it.
  };

  std::string device = "cpu";  // Or "cuda", which is "cuda:0", or "cuda:N".
  int threads = 0;             // 0 means one for each processor, and at most 8.
  // On the CPU, "avx512", "avx2" or "reference". By default the fastest that it
  // has.
  std::string kernels;
  Memory memory = Memory::kOwn;
  // A multiple of 64 that holds the largest page of any of the pool's caches.
  int64_t extent_bytes = 1 << 20;
  // The most that its caches may hold in all, in whole extents. Unset for any.
  std::optional<int64_t> max_bytes;
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_OPTIONS_H_
