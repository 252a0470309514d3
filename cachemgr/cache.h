#ifndef KVTIDE_CACHEMGR_CACHE_H_
#define KVTIDE_CACHEMGR_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "cachemgr/pool.h"
#include "cachemgr/snapshot.h"
#include "cachemgr/stats.h"
#include "kernels/tokens.h"

namespace kvtide {

namespace internal {
struct CacheState;
}  // namespace internal

// The keys and values of one sequence, under a byte budget.
//
// A method that returns an error has changed nothing, except as Attend says of
// a GPU. Calls from several threads are safe: those on one cache take turns,
// and those on different caches overlap. With the same kernels, equal calls
// give equal bits, whatever the threads, the batch or the forks.
//
// A child of fork(2) can use a cache that it inherits, unless that is on a GPU,
// has a directory as backing, or its pool was in a call. Then its methods fail,
// and its statistics are zero. The child never harms the parent's.
class Cache {
 public:
  // A cache with a pool of its own. A budget under the minimum is kOutOfRange.
  static absl::StatusOr<Cache> Create(const CacheOptions& options);
  // A cache in `pool`, which it keeps alive.
  static absl::StatusOr<Cache> Create(const CacheOptions& options,
                                      const Pool& pool);

  // The cache that Save was called on, in `pool`. From then on, equal calls
  // give both equal bits. A snapshot for another model is kFailedPrecondition,
  // and ReadSnapshotHeader tells of the other errors. If the cache had a
  // backing store, its exact pages go to `backing`. Its note goes to `note`, if
  // given.
  static absl::StatusOr<Cache> Load(absl::string_view snapshot,
                                    const Pool& pool,
                                    const ExpectedModel& expected = {},
                                    const std::string& backing = kMemoryBacking,
                                    std::string* note = nullptr);
  // The same from a file, which is read in pieces.
  static absl::StatusOr<Cache> LoadFile(
      const std::string& path, const Pool& pool,
      const ExpectedModel& expected = {},
      const std::string& backing = kMemoryBacking, std::string* note = nullptr);

  Cache(Cache&& other) noexcept;
  Cache& operator=(Cache&& other) noexcept;
  ~Cache();

  // Attends `queries` over the cached tokens of `layer` and, causally, over
  // `fresh`; then stores `fresh`. May demote or delete windows of any layer to
  // make room. `output` may overlap the inputs, at the cost of a copy.
  //
  // On a GPU the arrays are in its memory, and the work is only put on
  // `stream`. A number that is not finite, or too large, is then reported by a
  // later call, and by every call after that until Reset.
  absl::Status Attend(int layer, const Tokens& queries, const KeyValues& fresh,
                      const MutableTokens& output, Stream stream = {});

  // Forgets the positions from `tokens` on, in every layer. What they displaced
  // stays displaced. Truncating to CacheStats::whole_tokens undoes a step that
  // stopped between layers. It is kOutOfRange if a sliding layer has dropped
  // tokens that the next query would see; see CacheOptions::rewind_tokens.
  absl::Status Truncate(int64_t tokens);

  // Keeps the positions [start, end) hot from now on, in whole windows. They
  // may lie in the future. What is warm in them is promoted, though its lost
  // bits return only from a backing store; what is cold stays cold.
  absl::Status Pin(int64_t start, int64_t end);
  // Lets the policy move every window that [start, end) touches again.
  absl::Status Unpin(int64_t start, int64_t end);

  // Changes the budget, which is written as in CacheOptions. A lower one holds
  // when this returns, and the pool has the rest back. A backing store's
  // default limit follows the budget up; lowering sets it at what it was.
  absl::Status SetBudget(const std::string& budget);

  // A cache in the same pool that behaves as a copy would, with a budget of its
  // own. The two share their pages until one of them changes or drops one. Only
  // a cache that has been lent extents of its own is really copied.
  absl::StatusOr<Cache> Fork() const;

  // A snapshot, which opens on any device and in any later release. If the
  // layers differ in length, it holds them so, and a warning goes to standard
  // error.
  absl::StatusOr<std::string> Save(absl::string_view note = "") const;
  // The same into a file, in pieces, as WriteSnapshotFile says.
  absl::Status SaveFile(const std::string& path,
                        absl::string_view note = "") const;

  // Becomes the cache that Save was called on, whose options must have meant
  // the same, or else kFailedPrecondition. This one must have seen no token.
  absl::Status Restore(absl::string_view snapshot);

  // Lends extents, as Pool::AddExtents does, but to this cache alone and for as
  // long as it lives. It fills them before it takes any of the pool's.
  absl::Status AddExtents(std::span<std::byte* const> extents);
  // The most extents that it needs on the way to `tokens` in every layer, with
  // no pins. An error if its policy has no such bound, or could run out before.
  absl::StatusOr<int64_t> ExtentsFor(int64_t tokens) const;

  // Back to the state of a new cache, with no pins. It keeps its budget.
  void Reset();

  absl::StatusOr<KeptRows> Read(int layer, int kv_head) const;

  // Spans in order that cover every position that the layer has seen.
  absl::StatusOr<std::vector<TierSpan>> Tiers(int layer, int kv_head) const;

  CacheStats stats() const;
  int64_t tokens_seen() const;  // As in stats(), but cheap.

  // The options, with the defaults filled in. SetBudget changes them, and so
  // must not run while another thread reads them.
  const CacheOptions& options() const;
  int window_tokens() const;  // The policy's. Windows begin after the sinks.
  const Pool& pool() const { return pool_; }

 private:
  friend class Pool;
  friend struct internal::CacheState;

  Cache(Pool pool, std::unique_ptr<internal::CacheState> state);

  Pool pool_;
  std::unique_ptr<internal::CacheState> state_;
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_CACHE_H_
