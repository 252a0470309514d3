#ifndef KVTIDE_SIDECAR_STORES_VALKEY_READER_H_
#define KVTIDE_SIDECAR_STORES_VALKEY_READER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "cachemgr/streams.h"
#include "sidecar/stores/valkey_client.h"

namespace kvtide::server::valkey {

// As Store::Open. It holds one piece at a time.
absl::StatusOr<ByteSource> OpenSnapshot(
    const std::shared_ptr<Connection>& connection, const std::string& key);

}  // namespace kvtide::server::valkey

#endif  // KVTIDE_SIDECAR_STORES_VALKEY_READER_H_
