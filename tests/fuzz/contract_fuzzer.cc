// Any bytes are refused, or else give a result that is JSON in turn.

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "replay/contract/adjudicate.h"
#include "replay/io/json.h"
#include "replay/io/proto_json.h"

namespace kvtide::replay {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::string_view json(reinterpret_cast<const char*>(data), size);
  CheckFixture(json).IgnoreError();
  const auto result = Adjudicate(json);
  if (result.ok() && !ParseJson(ToJson(*result, JsonStyle::kOneLine)).ok()) {
    std::abort();
  }
  return 0;
}

}  // namespace kvtide::replay
