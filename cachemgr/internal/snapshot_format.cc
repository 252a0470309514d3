#include "cachemgr/internal/snapshot_format.h"

#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/crc32c.h"
#include "base/status_macros.h"
#include "kernels/half.h"

namespace kvtide {
namespace internal {
namespace {

constexpr uint32_t kVersion = 2;

template <typename Archive>
void Describe(Archive& archive, uint32_t version, SnapshotHeader& header) {
  const auto list = [&](auto& numbers) {
    archive.Items(numbers, [&](auto& number) { archive(number); });
  };
  CacheOptions& options = header.options;
  list(options.model_id);
  const auto describe_layer = [&](LayerOptions& layer) {
    archive(layer.query_heads, layer.kv_heads, layer.head_dim, layer.value_dim,
            layer.scale, layer.soft_cap, layer.sliding_window);
    list(layer.sink_logits);
    list(layer.rope_frequencies);
  };
  archive.Items(options.layers, describe_layer, kMaxLayers);
  list(options.budget);
  list(options.policy);
  list(options.kv_types);
  auto hot_dtype = static_cast<uint8_t>(options.hot_dtype);
  int sink_tokens = options.sink_tokens.value_or(0);
  archive(options.max_tokens, hot_dtype, sink_tokens, options.recent_tokens);
  options.hot_dtype = static_cast<DType>(hot_dtype);
  options.sink_tokens = sink_tokens;
  list(header.note);
  if (version < 2) return;
  // Only whether there is a backing store: its place is the reader's to choose.
  uint8_t has_backing = options.backing.empty() ? 0 : 1;
  archive(has_backing);
  options.backing = has_backing != 0 ? kMemoryBacking : "";
  list(options.backing_limit);
  list(options.nvm_noise);
  uint8_t has_profile = options.profile.has_value() ? 1 : 0;
  archive(has_profile);
  if (has_profile == 0) return;
  Profile& profile =
      options.profile ? *options.profile : options.profile.emplace();
  list(profile.model_id);
  const auto describe_heads = [&](LayerProfile& layer) {
    archive(layer.head_dim);
    archive.Items(layer.heads, [&](HeadWeights& h) {
      archive(h.keys, h.values, h.deletion);
    });
  };
  archive.Items(profile.layers, describe_heads, kMaxLayers);
  list(profile.kv_types);
  list(profile.nvm4_levels);
}

}  // namespace

absl::Status CorruptSnapshot(absl::string_view how) {
  return absl::DataLossError(absl::StrCat("the snapshot is corrupt: ", how,
                                          "; read the prompt again"));
}

SnapshotWriter::SnapshotWriter(SnapshotHeader header) : bytes_(kSnapshotMagic) {
  (*this)(kVersion);
  Describe(*this, kVersion, header);
}

std::string SnapshotWriter::Finish() && {
  (*this)(Crc32c(bytes_));
  return std::move(bytes_);
}

absl::StatusOr<SnapshotReader> SnapshotReader::Open(
    absl::string_view snapshot) {
  SnapshotReader reader;
  reader.rest_ = snapshot;
  if (!absl::ConsumePrefix(&reader.rest_, kSnapshotMagic)) {
    return absl::DataLossError("this is not a kvtide snapshot");
  }
  uint32_t version = 0;
  reader(version);
  if (!reader.ok() || reader.rest_.size() < sizeof(uint32_t)) {
    return CorruptSnapshot("it is cut short");
  }
  // Every version ends in this checksum.
  snapshot.remove_suffix(sizeof(uint32_t));
  reader.rest_.remove_suffix(sizeof(uint32_t));
  if (Crc32c(snapshot) != kernels::LoadAt<uint32_t>(snapshot.end(), 0)) {
    return CorruptSnapshot("its checksum is wrong");
  }
  if (version < 1 || version > kVersion) {
    return absl::UnimplementedError(absl::StrCat(
        "the snapshot is of version ", version, ", but this kvtide reads 1 to ",
        kVersion, "; use a newer kvtide"));
  }
  Describe(reader, version, reader.header_);
  if (!reader.ok()) return CorruptSnapshot("its header is cut short");
  return reader;
}

}  // namespace internal

absl::StatusOr<SnapshotHeader> ReadSnapshotHeader(absl::string_view snapshot) {
  KVTIDE_ASSIGN_OR_RETURN(const auto reader,
                          internal::SnapshotReader::Open(snapshot));
  return reader.header();
}

}  // namespace kvtide
