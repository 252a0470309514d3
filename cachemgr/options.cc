#include "cachemgr/options.h"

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

}  // namespace kvtide
