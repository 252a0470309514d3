#include "replay/io/json.h"

#include <iconv.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace kvtide::replay {
namespace {

// JSON begins with an ASCII character, so with no mark the zeros tell.
const char* WideEncoding(absl::string_view text) {
  if (text.size() < 4) return nullptr;
  if (text[0] == 0 && text[1] == 0) return "UTF-32BE";
  if (text[0] == 0 || absl::StartsWith(text, "\xFE\xFF")) return "UTF-16BE";
  if (text[1] != 0 && !absl::StartsWith(text, "\xFF\xFE")) return nullptr;
  return text[2] == 0 && text[3] == 0 ? "UTF-32LE" : "UTF-16LE";
}

absl::StatusOr<std::string> ToUtf8(absl::string_view text,
                                   const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return absl::UnimplementedError(absl::StrCat(
        "this system cannot read ", encoding, "; save it as UTF-8"));
  }
  const absl::Cleanup closer = [converter] { iconv_close(converter); };
  std::string converted(text.size() * 3 / 2, '\0');
  char* from = const_cast<char*>(text.data());
  char* to = converted.data();
  size_t unread = text.size();
  size_t room = converted.size();
  iconv(converter, &from, &unread, &to, &room);
  if (unread > 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "not JSON: byte ", text.size() - unread, " is not ", encoding));
  }
  converted.resize(converted.size() - room);
  return converted;
}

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
  std::string converted;
  if (const char* encoding = WideEncoding(text)) {
    KVTIDE_ASSIGN_OR_RETURN(converted, ToUtf8(text, encoding));
    text = converted;
  }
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

const Json& Member(const Json& object, const std::string& key) {
  static const Json* const kNull = new Json;
  const auto found = object.find(key);
  return found == object.end() ? *kNull : *found;
}

std::string Excerpt(const Json& value) {
  return Shorten(value.dump(-1, ' ', true, Json::error_handler_t::replace), 80);
}

}  // namespace kvtide::replay
