#include "cachemgr/options.h"

#include <algorithm>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/format.h"

namespace kvtide {

std::string DTypeName(DType dtype) {
  return std::string(kernels::FormatName(kernels::HotFormat(dtype)));
}

absl::StatusOr<DType> DTypeNamed(absl::string_view field,
                                 absl::string_view name) {
  const std::string brief =
      absl::StrReplaceAll(absl::AsciiStrToLower(name), {{"float", "f"}});
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    if (brief == DTypeName(dtype)) return dtype;
  }
  return absl::InvalidArgumentError(
      absl::StrCat(field, " is \"", absl::Utf8SafeCEscape(name),
                   "\", but must be f16, bf16 or f32"));
}

std::string WarningAbout(const CacheOptions& options) {
  const int64_t entries = std::ranges::count(options.kv_types, ',') + 1;
  if (entries == 1 || entries >= std::ssize(options.layers)) return "";
  return absl::StrCat("kv_types has ", entries, " entries for ",
                      options.layers.size(),
                      " layers, so the last covers the rest");
}

}  // namespace kvtide
