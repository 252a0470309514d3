#include "llama/settings.h"

#include <cstdlib>
#include <forward_list>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "llama/messages.h"

namespace kvtide::llama {
namespace {

// Null if the variable is unset or blank.
const char* Text(const char* variable) {
  static auto& kept = *new std::forward_list<std::string>;
  const char* value = std::getenv(variable);
  const auto text = absl::StripAsciiWhitespace(value == nullptr ? "" : value);
  return text.empty() ? nullptr : kept.emplace_front(text).c_str();
}

template <typename Number>
void TakeNumber(const char* variable, Number& option) {
  const char* text = Text(variable);
  if (text != nullptr && (!absl::SimpleAtoi(text, &option) || option < 0)) {
    Stop(variable, " is \"", absl::Utf8SafeCEscape(text),
         "\", but must be a whole number");
  }
}

Settings Read() {
  Settings settings;
  kvtide_cache_options& cache = settings.cache;
  cache.budget = Text("KVTIDE_BUDGET");
  if (cache.budget == nullptr) {
    Stop("each slot needs a budget; set KVTIDE_BUDGET, to 1GiB or 10%, say");
  }
  cache.policy = Text("KVTIDE_POLICY");
  cache.hot_dtype = Text("KVTIDE_HOT_DTYPE");
  cache.kv_types = Text("KVTIDE_KV_TYPES");
  cache.model_id = Text("KVTIDE_MODEL_ID");
  cache.backing = Text("KVTIDE_BACKING");
  cache.backing_limit = Text("KVTIDE_BACKING_LIMIT");
  cache.nvm_noise = Text("KVTIDE_NVM_NOISE");
  cache.profile = Text("KVTIDE_PROFILE");
  TakeNumber("KVTIDE_MAX_TOKENS", cache.max_tokens);
  TakeNumber("KVTIDE_SINK_TOKENS", cache.sink_tokens);
  TakeNumber("KVTIDE_RECENT_TOKENS", cache.recent_tokens);
  TakeNumber("KVTIDE_REWIND_TOKENS", cache.rewind_tokens);
  TakeNumber("KVTIDE_THREADS", settings.pool.threads);
  settings.pool.kernels = Text("KVTIDE_KERNELS");
  const char* device = Text("KVTIDE_DEVICE");
  if (device != nullptr && absl::AsciiStrToLower(device) != "cpu") {
    Stop("in llama.cpp it runs only on the CPU; unset KVTIDE_DEVICE");
  }

  kvtide_pool* pool = nullptr;
  if (kvtide_pool_create(&settings.pool, &pool) != KVTIDE_OK ||
      kvtide_cache_options_check(pool, &cache) != KVTIDE_OK) {
    Stop(kvtide_last_error());
  }
  kvtide_pool_free(pool);
  return settings;
}

}  // namespace

const Settings& TheSettings() {
  static const Settings kSettings = Read();
  return kSettings;
}

}  // namespace kvtide::llama
