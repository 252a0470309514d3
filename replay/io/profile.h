// Profiles from files. docs/calibration.md gives the format.

#ifndef KVTIDE_REPLAY_IO_PROFILE_H_
#define KVTIDE_REPLAY_IO_PROFILE_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cachemgr/profile.h"
#include "replay/io/files.h"

namespace kvtide::replay {

struct ProfileFile {
  // The part for some of the model's layers, by their numbers. A layer
  // that it lacks is left out, and a cache then refuses it.
  Profile For(std::span<const int> layers) const;

  Profile whole;
  std::vector<int> numbers;  // Of its layers, in the model.
  MappedFile source;
};

absl::StatusOr<ProfileFile> ReadProfile(const std::string& path);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_PROFILE_H_
