#include "cachemgr/size.h"

#include <cmath>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace kvtide {
namespace {

std::optional<double> UnitBytes(absl::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const size_t prefix = absl::string_view("kmgt").find(unit.front());
  if (prefix == absl::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, prefix + 1);
  if (unit.empty() || unit == "i" || unit == "ib") {
    return std::pow(1024, prefix + 1);
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<int64_t> ParseBytes(absl::string_view field,
                                   absl::string_view text) {
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const size_t unit_start = lower.find_last_of("0123456789.") + 1;
  const std::optional<double> unit =
      UnitBytes(absl::StripAsciiWhitespace(lower.substr(unit_start)));
  const std::string given =
      absl::StrCat(field, " is \"", absl::Utf8SafeCEscape(text), "\"");
  double number = 0;
  if (!unit || !absl::SimpleAtod(lower.substr(0, unit_start), &number)) {
    return absl::InvalidArgumentError(absl::StrCat(
        given, ", which is not a size; write it like 64MiB, 64 MB or 1.5G"));
  }
  const double bytes = std::floor(number * *unit + 1e-3);
  if (!(bytes >= 1 && bytes <= static_cast<double>(kMaxBytes))) {
    return absl::InvalidArgumentError(absl::StrCat(
        given, ", but must be from 1 B to ", FormatBytes(kMaxBytes)));
  }
  return static_cast<int64_t>(bytes);
}

std::string FormatBytes(int64_t bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < std::size(kUnits); ++unit) amount /= 1024;
  return absl::StrFormat("%.*g %s", amount < 999.5 ? 3 : 7,
                         amount < 999.5 ? amount : std::round(amount),
                         kUnits[unit]);
}

}  // namespace kvtide
