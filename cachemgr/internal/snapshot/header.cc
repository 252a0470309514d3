#include "cachemgr/internal/snapshot/header.h"

#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "cachemgr/fields.h"
#include "cachemgr/internal/snapshot/old_versions.h"

namespace kvtide::internal {
namespace {

template <typename T>
constexpr bool kIsOptional = false;
template <typename T>
constexpr bool kIsOptional<std::optional<T>> = true;
template <typename T>
constexpr bool kIsList = false;
template <typename T>
constexpr bool kIsList<std::vector<T>> = true;

template <typename T>
void Write(const T& value, SnapshotWriter& writer) {
  if constexpr (std::is_arithmetic_v<T>) {
    writer(value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    writer.Text(value);
  } else if constexpr (std::is_same_v<T, DType>) {
    writer.Text(DTypeName(value));
  } else if constexpr (kIsOptional<T>) {
    writer(static_cast<uint8_t>(value.has_value()));
    if (value.has_value()) Write(*value, writer);
  } else if constexpr (kIsList<T>) {
    writer.Items(value, [&](const auto& item) { Write(item, writer); });
  } else {
    writer(uint32_t{std::tuple_size_v<decltype(kFields<T>)>});
    ForEachField<T>([&](const char* name, auto member) {
      writer.Text(name);
      Write(value.*member, writer);
    });
  }
}

template <typename T>
absl::Status Read(SnapshotReader& reader, T& value);

template <typename Struct>
absl::Status ReadField(SnapshotReader& reader, Struct& value) {
  std::string name;
  reader.Text(name);
  std::optional<absl::Status> status;
  ForEachField<Struct>([&](const char* known, auto member) {
    if (name == known) status = Read(reader, value.*member);
  });
  if (status.has_value()) return *status;
  return FromLaterRelease(absl::StrCat("the option ", name));
}

template <typename T>
absl::Status Read(SnapshotReader& reader, T& value) {
  absl::Status status;
  if constexpr (std::is_same_v<T, bool>) {
    uint8_t byte = 0;
    reader(byte);
    value = byte != 0;
  } else if constexpr (std::is_arithmetic_v<T>) {
    reader(value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    reader.Text(value);
  } else if constexpr (std::is_same_v<T, DType>) {
    std::string name;
    reader.Text(name);
    KVTIDE_ASSIGN_OR_RETURN(value, DTypeNamed("hot_dtype", name.substr(0, 32)));
  } else if constexpr (kIsOptional<T>) {
    uint8_t present = 0;
    reader(present);
    if (present != 0) status = Read(reader, value.emplace());
  } else if constexpr (kIsList<T>) {
    // There are no more heads, or numbers in a list, than there may be layers.
    reader.Items(
        value, [&](auto& item) { status.Update(Read(reader, item)); },
        kMaxLayers);
  } else {
    uint32_t fields = 0;
    for (reader(fields); fields > 0 && status.ok(); --fields) {
      status = ReadField(reader, value);
    }
  }
  return status;
}

}  // namespace

void WriteHeader(CacheOptions options, absl::string_view note,
                 SnapshotWriter& writer) {
  if (!options.backing.empty()) options.backing = kMemoryBacking;
  Write(options, writer);
  writer.Text(note);
}

absl::StatusOr<SnapshotHeader> ReadHeader(SnapshotReader& reader) {
  SnapshotHeader header;
  absl::Status status;
  if (reader.version() < 3) {
    header = ReadOldHeader(reader);
  } else {
    status = Read(reader, header.options);
    if (status.ok()) reader.Text(header.note);
  }
  if (!reader.ok())
    return CorruptSnapshot("its header is cut short, or too long");
  KVTIDE_RETURN_IF_ERROR(status);
  // A snapshot may never choose a directory.
  if (!header.options.backing.empty()) header.options.backing = kMemoryBacking;
  return header;
}

}  // namespace kvtide::internal
