#ifndef KVTIDE_LLAMA_SETTINGS_H_
#define KVTIDE_LLAMA_SETTINGS_H_

#include "c/kvtide.h"

namespace kvtide::llama {

// From the KVTIDE_ variables.
struct Settings {
  kvtide_cache_options cache = KVTIDE_CACHE_OPTIONS_INIT;  // With no layers.
  kvtide_pool_options pool = KVTIDE_POOL_OPTIONS_INIT;
};

// The first call reads them, and stops the program if no model could take them.
const Settings& TheSettings();

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_SETTINGS_H_
