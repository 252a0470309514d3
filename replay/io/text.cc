#include "replay/io/text.h"

#include <iconv.h>

#include <cstddef>
#include <cstdint>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"

namespace kvtide::replay {
namespace {

// With no mark, the zeros of the first character tell.
const char* WideEncoding(absl::string_view text) {
  if (text.size() < 4) return nullptr;
  if (text[0] == 0 && text[1] == 0) return "UTF-32BE";
  if (text[0] == 0 || absl::StartsWith(text, "\xFE\xFF")) return "UTF-16BE";
  if (text[1] != 0 && !absl::StartsWith(text, "\xFF\xFE")) return nullptr;
  return text[2] == 0 && text[3] == 0 ? "UTF-32LE" : "UTF-16LE";
}

absl::StatusOr<std::string> Convert(absl::string_view text,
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
    return absl::InvalidArgumentError(
        absl::StrCat("byte ", text.size() - unread, " is not ", encoding));
  }
  converted.resize(converted.size() - room);
  return converted;
}

}  // namespace

absl::StatusOr<std::string> DecodeText(absl::string_view bytes) {
  std::string converted;
  if (const char* encoding = WideEncoding(bytes)) {
    KVTIDE_ASSIGN_OR_RETURN(converted, Convert(bytes, encoding));
    bytes = converted;
  }
  return std::string(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
}

}  // namespace kvtide::replay
