#include "replay/io/json.h"

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "replay/io/files.h"
#include "replay/io/text.h"

namespace kvtide::replay {
namespace {

// The parser has no limit of its own, and comparing or printing a value
// recurses. It also takes a zero byte for the end of the text.
absl::Status CheckStructure(absl::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\0') {
      return absl::InvalidArgumentError(
          absl::StrCat("not JSON: byte ", i, " is zero"));
    }
    if (c == '"') in_string = !in_string;
    if (in_string) {
      if (c == '\\') ++i;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxJsonDepth) {
      return absl::InvalidArgumentError(
          absl::StrCat("the JSON's nesting is past the limit of ",
                       kMaxJsonDepth, " levels, at byte ", i));
    }
  }
  return absl::OkStatus();
}

std::string Shorten(std::string text, size_t most) {
  if (text.size() > most) text.replace(most, std::string::npos, "...");
  return text;
}

}  // namespace

absl::StatusOr<Json> ParseJson(absl::string_view text) {
  const absl::StatusOr<std::string> decoded = DecodeText(text);
  KVTIDE_RETURN_IF_ERROR(About("not JSON", decoded.status()));
  text = *decoded;
  if (absl::StripAsciiWhitespace(text).empty()) {
    return absl::InvalidArgumentError("it is empty, but must be JSON");
  }
  KVTIDE_RETURN_IF_ERROR(CheckStructure(text));
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    // The message begins with the exception's id, and may end with raw input.
    std::string cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    cause.erase(0, cause.find(' ') + 1);
    return absl::InvalidArgumentError(
        absl::StrCat("not JSON: ", Shorten(cause, 200)));
  }
}

const Json& Member(const Json& object, absl::string_view key) {
  static const Json* const kNull = new Json;
  const auto found = object.find(std::string(key));
  return found == object.end() ? *kNull : *found;
}

std::string Excerpt(const Json& value) {
  return Shorten(value.dump(-1, ' ', true, Json::error_handler_t::replace), 80);
}

}  // namespace kvtide::replay
