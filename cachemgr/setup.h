// Internal: what the project's own programs need to choose a cache's options.

#ifndef KVTIDE_CACHEMGR_SETUP_H_
#define KVTIDE_CACHEMGR_SETUP_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cachemgr/options.h"
#include "cachemgr/pool.h"

namespace kvtide {

struct PolicyTraits {
  bool hard_budget = false;
  bool takes_kv_types = false;  // And nvm_noise. It never deletes.
  bool takes_backing_and_profile = false;
};

std::vector<std::string> PolicyNames();
// All false for an unknown name, which a cache refuses.
PolicyTraits TraitsOf(absl::string_view policy);

// Fails for what is wrong with the options whatever the model. It ignores their
// layers and max_tokens, and all of their profile but its kv_types.
absl::Status CheckWithoutModel(CacheOptions options, const Pool& pool);

// A pool that starts no threads. `lender` calls `work` on from one to `threads`
// threads at once, and waits for them.
absl::StatusOr<Pool> PoolOnLentThreads(
    const PoolOptions& options,
    std::function<void(int threads, absl::FunctionRef<void()> work)> lender);

// Why a child of fork(2) cannot use the cache, for the methods that give no
// status.
absl::Status CheckUsable(const Cache& cache);

// The most memory that a cache can come to hold is the sum of these two. It is
// the budget, if that is hard. The second counts `more_tokens` as pinned too.
int64_t MostBytesUnpinned(const Cache& cache);
int64_t MostBytesPinned(const Cache& cache, int64_t more_tokens = 0);

// What is allowed in the options but may be a slip; empty if there is nothing.
std::string WarningAbout(const CacheOptions& options);

// Profile::nvm4_levels for these [rows, dim] values.
absl::StatusOr<std::vector<float>> FitNvm4Levels(std::span<const float> values,
                                                 int dim);

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_SETUP_H_
