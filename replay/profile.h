// Profiles from files. docs/calibration.md gives the format.

#ifndef KVTIDE_REPLAY_PROFILE_H_
#define KVTIDE_REPLAY_PROFILE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/profile.h"
#include "replay/trace.h"

namespace kvtide::replay {

struct ProfileFile {
  // The part for the trace's layers, which may be some of the model's. A layer
  // that it lacks is left out, and a cache then refuses it.
  Profile For(const Trace& trace) const;

  Profile whole;
  std::vector<int> numbers;  // Of its layers, in the model.
  std::string sha256;
};

absl::StatusOr<ProfileFile> ReadProfile(const std::string& path);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_PROFILE_H_
