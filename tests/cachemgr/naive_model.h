// A naive model of a cache.
//
// It keeps a page of its own for every window, with no budget, slabs, sharing
// or batches. It learns from the cache only which format each window is now in
// and which were recalled, checks that each change was allowed, and recodes its
// own page to match. Rows, outputs and scores must then agree.

#ifndef KVTIDE_TESTS_CACHEMGR_NAIVE_MODEL_H_
#define KVTIDE_TESTS_CACHEMGR_NAIVE_MODEL_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cachemgr/cache.h"
#include "kernels/rope.h"
#include "tests/support/calls.h"
#include "tests/support/pages.h"

namespace kvtide::test {

class NaiveModel {
 public:
  // The hot type must be f32.
  explicit NaiveModel(const CacheOptions& options);

  int64_t length(int layer) const { return lengths_[layer]; }

  // Each is what has just been done to the cache. Follow must come next.
  void Attend(int layer, const Call& call, const Cache& cache);
  void Truncate(int64_t tokens);
  void SetPinned(int64_t start, int64_t end, bool pinned);

  // Follows the cache's moves, and compares everything that it holds.
  void Follow(const Cache& cache);

  // Whether a sliding layer lacks a token that the query at `position` sees.
  bool SlidingLayerLacksTokens(int64_t position) const;

 private:
  // The keys or the values of one window.
  struct Side {
    // Changes format; `rows` then hold what the new page decodes to.
    void Become(const std::string& name, const kernels::PageShape& shape,
                bool keep_codes);

    std::string type = "f32";
    std::vector<float> rows;
    std::optional<OwnedPage> page;
    std::optional<OwnedPage> kept;
    std::vector<float> exact;  // Empty if the backing store lacks it.
  };

  struct Window {
    int tokens = 0;
    Side keys;
    Side values;
    double score = 0;  // NaN to take the cache's.
    int64_t recalls = 0;
    Noise noise;  // While it is in the store's index.
  };

  using Windows = std::map<int64_t, Window>;  // By first position; sinks too.

  int64_t StartOf(int64_t position) const;
  bool MustBeKept(int layer, int64_t first, int64_t end) const;
  void Store(int layer, int head, const Call& call);
  // A window is there once for each block of queries that recalled it.
  std::multiset<int64_t> Recalled(int layer, int head, const Cache& cache);
  KeptRows Rows(int layer, int head, const std::multiset<int64_t>& exact = {});
  std::vector<Noise> Noises(int layer, int head,
                            const std::multiset<int64_t>& exact);
  void Recode(int layer, int64_t first, Window& window, const std::string& keys,
              const std::string& values, bool keep_codes);
  void Index(int layer, Window& window) const;
  void FollowDeletion(int layer, Windows& windows, const TierSpan& span);
  void FollowWindow(int layer, Window& window, const TierSpan& span);

  CacheOptions options_;
  bool has_slots_;
  int sinks_;
  int window_;
  std::vector<int64_t> lengths_;
  int64_t recalls_ = 0;
  std::map<std::pair<int, int>, Windows> heads_;
  // Pages point to these, and copies of the model have those pages.
  std::vector<std::shared_ptr<kernels::Rope>> ropes_;
  std::set<int64_t> pinned_;  // The starts of windows.
};

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CACHEMGR_NAIVE_MODEL_H_
