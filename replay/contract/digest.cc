#include "replay/contract/digest.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "replay/io/json.h"
#include "replay/io/sha256.h"

namespace kvtide::replay {

std::string GoNumber(double value) {
  if (std::signbit(value)) return absl::StrCat("-", GoNumber(-value));
  // The shortest digits that read back, as in "1.25e-07".
  std::array<char, 32> buffer{};
  std::to_chars(buffer.begin(), buffer.end(), value,
                std::chars_format::scientific);
  const std::string text = buffer.data();
  if (value != 0 && (value < 1e-6 || value >= 1e21)) {
    return absl::StrReplaceAll(text, {{"e-0", "e-"}});
  }
  const size_t e = text.find('e');
  const int exponent = std::stoi(text.substr(e + 1));
  std::string digits = absl::StrReplaceAll(text.substr(0, e), {{".", ""}});
  if (exponent < 0) {
    return absl::StrCat("0.", std::string(-exponent - 1, '0'), digits);
  }
  const size_t whole = exponent + 1;
  if (digits.size() > whole) return digits.insert(whole, 1, '.');
  return digits.append(whole - digits.size(), '0');
}

std::string GoString(const std::string& text) {
  return absl::StrReplaceAll(Json(text).dump(), {{"<", "\\u003c"},
                                                 {">", "\\u003e"},
                                                 {"&", "\\u0026"},
                                                 {"\u2028", "\\u2028"},
                                                 {"\u2029", "\\u2029"}});
}

std::string DigestOfTrace(const v1::ContractRequest& request) {
  const auto word = [](bool flag) { return flag ? "true" : "false"; };
  Hasher hasher;
  hasher.Add("[");
  const char* separator = "";
  for (const v1::ContractRequest::Event& event : request.trace()) {
    hasher.Add(absl::StrFormat(
        R"(%s{"step":%d,"window_id":%s,"full_bytes":%d,"quantized_bytes":%d,)"
        R"("future_attention_mass":%s,"ordinary_evicted":%s,"qevict_tier":%s,)"
        R"("reactivated":%s})",
        separator, event.step(), GoString(event.window_id()),
        event.full_bytes(), event.quantized_bytes(),
        GoNumber(event.future_attention_mass()), word(event.ordinary_evicted()),
        GoString(event.qevict_tier()), word(event.reactivated())));
    separator = ",";
  }
  hasher.Add("]");
  return hasher.Finish();
}

std::string DigestOfNoTrace() {
  Hasher hasher;
  hasher.Add("null");
  return hasher.Finish();
}

}  // namespace kvtide::replay
