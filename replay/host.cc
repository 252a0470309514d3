#include "replay/host.h"

#include <sys/utsname.h>

#include <fstream>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/system.h"

namespace kvtide::replay {

std::string HostPlatform() {
  utsname names = {};
  uname(&names);
  return absl::StrCat(names.sysname, " ", names.machine);
}

std::string HostDevice(const std::string& device) {
  if (device != "cpu")
    return absl::StrCat(device, " beside ", HostDevice("cpu"));
  std::ifstream facts(system::kProcessorFacts);
  for (std::string line; std::getline(facts, line);) {
    if (!line.starts_with("model name")) continue;
    line.erase(0, line.find(':') + 1);
    absl::StripAsciiWhitespace(&line);
    if (!line.empty()) return line;
  }
  return "CPU";
}

}  // namespace kvtide::replay
