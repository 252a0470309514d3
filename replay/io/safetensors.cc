#include "replay/io/safetensors.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "cachemgr/size.h"
#include "replay/io/files.h"
#include "replay/io/json.h"

namespace kvtide::replay {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr size_t kMaxAxes = 16;

template <typename... Parts>
absl::Status Corrupt(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

absl::StatusOr<absl::string_view> HeaderOf(absl::string_view file) {
  if (file.size() <= kLengthBytes) {
    return Corrupt("it has ", file.size(),
                   " bytes, too few for a safetensors header; it is empty or "
                   "truncated");
  }
  if (file[kLengthBytes] != '{') {
    return Corrupt("it is not a safetensors file: no header begins at byte 8");
  }
  uint64_t length = 0;
  for (size_t i = 0; i < kLengthBytes; ++i) {
    length |= uint64_t{static_cast<uint8_t>(file[i])} << (8 * i);
  }
  if (length > kMaxHeaderBytes) {
    return Corrupt("its header claims ", length, " bytes, but the limit is ",
                   FormatBytes(kMaxHeaderBytes));
  }
  if (length > file.size() - kLengthBytes) {
    return Corrupt("it is truncated: its header claims ", length,
                   " bytes, but only ", file.size() - kLengthBytes, " follow");
  }
  return file.substr(kLengthBytes, length);
}

absl::StatusOr<std::vector<uint64_t>> Counts(const Json& entry,
                                             const std::string& field) {
  const Json& list = Member(entry, field);
  if (!list.is_array() || list.size() > kMaxAxes ||
      !std::all_of(list.begin(), list.end(),
                   [](const Json& n) { return n.is_number_unsigned(); })) {
    return Corrupt(field, " is ", Excerpt(list),
                   ", but must be a short list of whole numbers");
  }
  return list.get<std::vector<uint64_t>>();
}

// Nothing if the product overflows.
std::optional<uint64_t> Product(uint64_t product,
                                const std::vector<uint64_t>& factors) {
  for (const uint64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) return std::nullopt;
  }
  return product;
}

absl::StatusOr<Tensor> ParseTensor(const Json& entry, absl::string_view data) {
  const Json& dtype = Member(entry, "dtype");
  if (!dtype.is_string()) {
    return Corrupt("dtype is ", Excerpt(dtype), ", but must be a string");
  }
  Tensor tensor = {.dtype = dtype};
  KVTIDE_ASSIGN_OR_RETURN(tensor.shape, Counts(entry, "shape"));
  KVTIDE_ASSIGN_OR_RETURN(const auto offsets, Counts(entry, "data_offsets"));
  const std::string given = absl::StrCat(
      "data_offsets is [", absl::StrJoin(offsets, ", "), "], but ");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return Corrupt(given, "must be a start and an end");
  }
  if (offsets[1] > data.size()) {
    return Corrupt(given, "the file has ", data.size(),
                   " bytes of data; it is truncated, or its header is wrong");
  }
  tensor.data = data.substr(offsets[0], offsets[1] - offsets[0]);
  const bool half = tensor.dtype == "F16" || tensor.dtype == "BF16";
  if ((half || tensor.dtype == "F32") &&
      Product(half ? 2 : 4, tensor.shape) != tensor.data.size()) {
    return Corrupt(given, "that is not the size of shape [",
                   absl::StrJoin(tensor.shape, ", "), "] in ", tensor.dtype);
  }
  return tensor;
}

absl::Status ParseMetadata(const Json& entries, Safetensors& parsed) {
  if (entries.is_null()) return absl::OkStatus();
  if (!entries.is_object()) {
    return Corrupt("__metadata__ is ", Excerpt(entries),
                   ", but must be an object");
  }
  for (const auto& [key, value] : entries.items()) {
    if (!value.is_string()) {
      return Corrupt("metadata ", Excerpt(key), " is ", Excerpt(value),
                     ", but safetensors allows only strings");
    }
    parsed.metadata[key] = value;
  }
  return absl::OkStatus();
}

absl::Status CheckTiling(const Safetensors& parsed, absl::string_view data) {
  std::vector<std::tuple<size_t, size_t, std::string>> ranges;
  ranges.reserve(parsed.tensors.size());
  for (const auto& [name, tensor] : parsed.tensors) {
    ranges.emplace_back(tensor.data.data() - data.data(), tensor.data.size(),
                        name);
  }
  std::sort(ranges.begin(), ranges.end());
  size_t covered = 0;
  for (const auto& [start, size, name] : ranges) {
    if (start != covered) {
      return Corrupt("tensor ", Excerpt(name), ": data_offsets begins at ",
                     start, ", but the tensor before it ends at ", covered);
    }
    covered += size;
  }
  if (covered == data.size()) return absl::OkStatus();
  return Corrupt("the header's data_offsets cover ", covered,
                 " bytes, but the file has ", data.size(), " bytes of data");
}

}  // namespace

absl::StatusOr<Safetensors> ParseSafetensors(absl::string_view file) {
  KVTIDE_ASSIGN_OR_RETURN(const absl::string_view text, HeaderOf(file));
  const absl::StatusOr<Json> header = ParseJson(text);
  KVTIDE_RETURN_IF_ERROR(About("header", header.status()));
  const absl::string_view data = file.substr(kLengthBytes + text.size());
  Safetensors parsed;
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__") {
      KVTIDE_RETURN_IF_ERROR(ParseMetadata(entry, parsed));
    } else if (auto tensor = ParseTensor(entry, data); tensor.ok()) {
      parsed.tensors[name] = *std::move(tensor);
    } else {
      return Corrupt("tensor ", Excerpt(name), ": ", tensor.status().message());
    }
  }
  KVTIDE_RETURN_IF_ERROR(CheckTiling(parsed, data));
  return parsed;
}

}  // namespace kvtide::replay
