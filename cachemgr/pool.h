#ifndef KVTIDE_CACHEMGR_POOL_H_
#define KVTIDE_CACHEMGR_POOL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "kernels/tokens.h"

namespace kvtide {

class Cache;

namespace internal {
class PoolState;
}  // namespace internal

// One sequence's share of a batch; see Cache::Attend.
struct AttendRequest {
  Cache* cache = nullptr;
  Tokens queries;        // [tokens, query_heads, query_dim()]
  KeyValues fresh;       // [tokens, kv_heads, head_dim or value_dim]
  MutableTokens output;  // [tokens, query_heads, value_dim]
};

// The memory, threads and kernels that caches share. Copies refer to the same
// pool, which lives until the last of them and of its caches is gone.
// Thread-safe.
class Pool {
 public:
  // A device that this machine or this build lacks is kUnavailable.
  static absl::StatusOr<Pool> Create(const PoolOptions& options);

  // Internal: a pool on a back end of the caller's choice.
  explicit Pool(std::shared_ptr<internal::PoolState> state);

  // Attends one layer for a ragged batch of this pool's caches, each at most
  // once. A request that fails leaves its cache as it was, and harms no other.
  // On a GPU, this and the pool's later calls put their work on `stream`, which
  // must live until another has taken its place or the pool is gone. A stream
  // that is being captured into a graph is refused.
  std::vector<absl::Status> Attend(int layer,
                                   std::span<const AttendRequest> requests,
                                   Stream stream = {}) const;

  // Waits for a GPU to do all that the pool has given it. If it has failed,
  // this and all later calls give kInternal.
  absl::Status Synchronize() const;
  // Internal: names the work so far, and tells without waiting if it is done.
  int64_t Mark() const;
  bool Reached(int64_t mark) const;

  // Lends memory to a pool with Memory::kCaller. Each extent is extent_bytes
  // long and aligned to 64 bytes, and must outlive the pool.
  absl::Status AddExtents(std::span<std::byte* const> extents) const;

  // The size of the extents that caches hold now. What forks share counts once.
  int64_t held_bytes() const;

  // Internal: limits the exact pages that all its caches keep in backing
  // stores, and tells their size. What forks share counts once. Steps that run
  // at once can pass the limit by what they are writing.
  void LimitBacking(int64_t bytes) const;
  int64_t backing_bytes() const;

  // The kernels in use, such as "avx2" or "cuda".
  std::string kernels() const;
  // "cpu" or "cuda:N".
  std::string device() const;

 private:
  friend class Buffer;
  friend class Cache;

  std::shared_ptr<internal::PoolState> state_;
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_POOL_H_
