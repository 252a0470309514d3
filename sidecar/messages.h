// Between the library's types and the protocol's.

#ifndef KVTIDE_SIDECAR_MESSAGES_H_
#define KVTIDE_SIDECAR_MESSAGES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cachemgr/options.h"
#include "cachemgr/stats.h"
#include "kvtide/v1/sidecar.pb.h"

namespace kvtide::server {

absl::StatusOr<std::vector<LayerOptions>> FromMessage(
    const google::protobuf::RepeatedPtrField<v1::LayerOptions>& layers);
// `directory` is the server's, for backing stores; it may be empty.
absl::StatusOr<CacheOptions> FromMessage(const v1::CacheOptions& message,
                                         const std::string& directory);

inline bool IsOnDisk(const CacheOptions& options) {
  return !options.backing.empty() && options.backing != kMemoryBacking;
}

// The server's own limits, which bound what even describing a cache can cost.
absl::Status CheckWithinLimits(const CacheOptions& options);

void ToMessage(const CacheOptions& options, v1::CacheOptions& message);
void ToMessage(const CacheStats& stats, v1::Stats& message);
void ToMessage(const KeptRows& rows, v1::KeptRows& message);
void ToMessage(const std::vector<TierSpan>& spans, v1::TierSpans& message);

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_MESSAGES_H_
