// Any bytes are refused, or else give a cache that can be used and saved again.
// The checksum is added here, or hardly an input would get past it.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/crc32c.h"
#include "cachemgr/cache.h"
#include "cachemgr/streams.h"

namespace kvtide {
namespace {

// The sidecar has limits too. These keep each input quick.
absl::Status CheckSmall(const CacheOptions& options) {
  int64_t heads = 0;
  for (const LayerOptions& layer : options.layers)
    heads += std::abs(int64_t{layer.query_heads}) +
             std::abs(int64_t{layer.kv_heads});
  return heads <= 256 ? absl::OkStatus()
                      : absl::InvalidArgumentError("too large");
}

void Step(Cache& cache, int layer, int64_t tokens) {
  const LayerOptions& shape = cache.options().layers[layer];
  std::vector<float> input(tokens * shape.query_heads * 1024, 0.5F);
  std::vector<float> output(input.size());
  const auto rows = [&](int heads, int dim) {
    return Tokens::Dense(input.data(), DType::kF32, tokens, heads, dim);
  };
  cache
      .Attend(layer, rows(shape.query_heads, shape.query_dim()),
              {rows(shape.kv_heads, shape.head_dim),
               rows(shape.kv_heads, shape.value_dim)},
              MutableTokens::Dense(output.data(), DType::kF32, tokens,
                                   shape.query_heads, shape.value_dim))
      .IgnoreError();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Pool pool = Pool::Create({.threads = 1}).value();
  std::string bytes(reinterpret_cast<const char*>(data), size);
  const uint32_t checksum = Crc32c(bytes, 0);
  bytes.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));

  SnapshotChecker checker;
  const bool passes = checker.Add(bytes.substr(0, size / 2)).ok() &&
                      checker.Add(bytes.substr(size / 2)).ok() &&
                      checker.Finish(INT64_MAX).ok();
  absl::StatusOr<Cache> cache =
      LoadFrom(ByteSource::Of(bytes), pool, {.check = CheckSmall});
  if (!cache.ok()) return 0;
  if (!passes) std::abort();
  for (const int64_t tokens : {1, 40}) {
    for (int layer = 0; layer < std::ssize(cache->options().layers); ++layer) {
      cache->Read(layer, 0).IgnoreError();
      Step(*cache, layer, tokens);
    }
  }
  cache->Truncate(cache->tokens_seen() / 2).IgnoreError();
  const absl::StatusOr<std::string> again = cache->Save();
  if (again.ok() && !Cache::Load(*again, pool).ok()) std::abort();
  return 0;
}

}  // namespace kvtide
