// What snapshot.h declares, and all that saves or loads a Cache.

#include "cachemgr/snapshot.h"

#include <algorithm>
#include <iostream>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/cache.h"
#include "cachemgr/internal/cache_state.h"
#include "cachemgr/internal/checks.h"
#include "cachemgr/internal/limits.h"
#include "cachemgr/internal/snapshot/header.h"
#include "cachemgr/internal/snapshot/state.h"
#include "cachemgr/internal/snapshot/stream.h"
#include "cachemgr/internal/statistics.h"
#include "cachemgr/streams.h"
#include "cachemgr/whole_file.h"

namespace kvtide {
namespace {

using internal::CacheState;
using internal::Sequence;
using internal::SnapshotReader;

FileToWrite SnapshotFile(const std::string& path) { return {path, path, 0600}; }

absl::Status PrepareToSave(Sequence& sequence, absl::string_view note) {
  KVTIDE_RETURN_IF_ERROR(internal::CheckRange("the size of note",
                                              std::ssize(note), 0, UINT32_MAX));
  KVTIDE_RETURN_IF_ERROR(internal::ObserveAll(sequence));
  const int64_t whole = sequence.table.FewestTokens();
  if (whole < sequence.table.MostTokens()) {
    std::cerr << absl::StrCat(
        "kvtide: warning: saving a step that has stopped half way: some layers "
        "have ",
        sequence.table.MostTokens(), " tokens, and others ", whole,
        "; truncating to whole_tokens undoes it, now or after loading\n");
  }
  return absl::OkStatus();
}

absl::Status CheckSameOptions(const Sequence& own,
                              const CacheOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(
      const auto layout,
      internal::MakeLayout(options, own.pool.extent_bytes()));
  KVTIDE_ASSIGN_OR_RETURN(const internal::Limits limits,
                          internal::LimitsOf(*layout, layout->options));
  if (limits == own.limits && MeanTheSame(*layout, *own.layout))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the snapshot's budget or other options are not this cache's");
}

}  // namespace

absl::Status SaveTo(const Cache& cache, absl::string_view note, ByteSink sink) {
  CacheState& state = CacheState::Of(cache);
  return state.Use([&](Sequence& sequence) {
    KVTIDE_RETURN_IF_ERROR(PrepareToSave(sequence, note));
    internal::SnapshotWriter writer(sink);
    internal::WriteHeader(state.options, note, writer);
    internal::WriteState(sequence, writer);
    KVTIDE_RETURN_IF_ERROR(sequence.status());
    return writer.Finish();
  });
}

absl::StatusOr<std::string> Cache::Save(absl::string_view note) const {
  std::string bytes;
  KVTIDE_RETURN_IF_ERROR(state_->Use([&](Sequence& sequence) {
    // Enough, unless pages are tiny, for the string not to be copied as it
    // grows.
    bytes.reserve(sequence.used_bytes() + sequence.exact.bytes() * 65 / 64 +
                  note.size());
    return absl::OkStatus();
  }));
  KVTIDE_RETURN_IF_ERROR(SaveTo(*this, note, [&](absl::string_view more) {
    bytes.append(more.data(), more.size());
    return absl::OkStatus();
  }));
  return bytes;
}

absl::Status Cache::SaveFile(const std::string& path,
                             absl::string_view note) const {
  return WriteWholeFile(SnapshotFile(path), [&](ByteSink sink) {
    return SaveTo(*this, note, sink);
  });
}

absl::StatusOr<Cache> LoadFrom(ByteSource source, const Pool& pool,
                               const Loading& loading) {
  std::optional<Cache> cache;
  SnapshotHeader header;
  KVTIDE_RETURN_IF_ERROR(SnapshotReader::Read(
      std::move(source), [&](SnapshotReader& reader) -> absl::Status {
        reader.AllowOnly(loading.most_header_bytes);
        KVTIDE_ASSIGN_OR_RETURN(header, internal::ReadHeader(reader));
        reader.AllowOnly(INT64_MAX);
        CacheOptions& options = header.options;
        if (loading.check) KVTIDE_RETURN_IF_ERROR(loading.check(options));
        KVTIDE_RETURN_IF_ERROR(internal::CheckModel(options, loading.expected));
        if (!options.backing.empty() && !loading.backing.empty())
          options.backing = loading.backing;
        KVTIDE_ASSIGN_OR_RETURN(cache, Cache::Create(options, pool));
        if (loading.admit) {
          KVTIDE_RETURN_IF_ERROR(loading.admit(*cache));
        }
        return CacheState::Of(*cache).Use(
            [&](Sequence& sequence) { return ReadState(reader, sequence); });
      }));
  if (loading.note != nullptr) *loading.note = std::move(header.note);
  return *std::move(cache);  // NOLINT(bugprone-unchecked-optional-access)
}

absl::StatusOr<Cache> Cache::Load(absl::string_view snapshot, const Pool& pool,
                                  const ExpectedModel& expected,
                                  const std::string& backing,
                                  std::string* note) {
  return LoadFrom(ByteSource::Of(snapshot), pool, {expected, backing, note});
}

absl::StatusOr<Cache> Cache::LoadFile(const std::string& path, const Pool& pool,
                                      const ExpectedModel& expected,
                                      const std::string& backing,
                                      std::string* note) {
  KVTIDE_ASSIGN_OR_RETURN(ByteSource source, ByteSource::OfFile(path));
  return LoadFrom(std::move(source), pool, {expected, backing, note});
}

absl::Status Cache::Restore(absl::string_view snapshot) {
  return state_->Use([&](Sequence& sequence) {
    std::unique_ptr<Sequence> restored = sequence.Successor();
    KVTIDE_RETURN_IF_ERROR(SnapshotReader::Read(
        ByteSource::Of(snapshot), [&](SnapshotReader& reader) -> absl::Status {
          KVTIDE_ASSIGN_OR_RETURN(const SnapshotHeader header,
                                  internal::ReadHeader(reader));
          const CacheOptions& own = state_->options;
          KVTIDE_RETURN_IF_ERROR(
              internal::CheckModel(header.options, {own.model_id, own.layers}));
          KVTIDE_RETURN_IF_ERROR(CheckSameOptions(sequence, header.options));
          if (sequence.table.MostTokens() > 0) {
            return absl::FailedPreconditionError(
                "the cache is not empty; reset it first");
          }
          return ReadState(reader, *restored);
        }));
    state_->sequence = std::move(restored);
    return absl::OkStatus();
  });
}

absl::StatusOr<SnapshotHeader> ReadSnapshotHeader(absl::string_view snapshot) {
  absl::StatusOr<SnapshotHeader> header;
  KVTIDE_RETURN_IF_ERROR(SnapshotReader::Read(
      ByteSource::Of(snapshot), [&](SnapshotReader& reader) {
        return (header = internal::ReadHeader(reader)).status();
      }));
  return header;
}

absl::Status WriteSnapshotFile(const std::string& path,
                               absl::string_view snapshot) {
  return WriteWholeFile(SnapshotFile(path),
                        [&](ByteSink sink) { return sink(snapshot); });
}

absl::StatusOr<std::string> ReadSnapshotFile(const std::string& path) {
  KVTIDE_ASSIGN_OR_RETURN(const ByteSource file, ByteSource::OfFile(path));
  // Any other file is refused on its first bytes, however large it is.
  const size_t start =
      std::min<size_t>(internal::kSnapshotMagic.size(), file.size);
  std::string bytes(start, '\0');
  KVTIDE_RETURN_IF_ERROR(file.read(bytes));
  if (bytes != internal::kSnapshotMagic) return bytes;
  bytes.resize(file.size);
  KVTIDE_RETURN_IF_ERROR(file.read(std::span(bytes).subspan(start)));
  return bytes;
}

}  // namespace kvtide
