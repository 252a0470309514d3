// Short ways to make and drive a cache.

#ifndef KVTIDE_TESTS_SUPPORT_CACHES_H_
#define KVTIDE_TESTS_SUPPORT_CACHES_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cachemgr/cache.h"
#include "tests/support/calls.h"
#include "tests/support/rig.h"
#include "tests/support/rows.h"

namespace kvtide::test {

MATCHER(IsOk, "") { return arg.ok(); }

MATCHER_P2(FailsWith, code, text, "") {
  return arg.code() == code &&
         std::string(arg.message()).find(text) != std::string::npos;
}

// Two layers of 4 query heads over 2 KV heads of size 64, with a budget of
// `tokens` dense tokens.
CacheOptions SmallOptions(const std::string& policy, int tokens);

// In a pool of its own, on the device under test.
Cache NewCache(const CacheOptions& options);

// Gives every layer `tokens` Gaussian tokens in chunks, and returns all the
// outputs, joined.
std::vector<float> Feed(Cache& cache, int64_t tokens, int64_t chunk,
                        Random& random);

// Everything that can be seen of a cache's contents, as bytes to compare.
std::string Fingerprint(const Cache& cache);

TierSpan SpanAt(const Cache& cache, int layer, int head, int64_t position);

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_CACHES_H_
