#include "replay/io/profile.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "replay/io/files.h"
#include "replay/io/json.h"

namespace kvtide::replay {
namespace {

constexpr int64_t kMostBytes = 64 << 20;

// The JSON library throws what is missing or has the wrong type.
ProfileFile FromJson(const Json& json) {
  ProfileFile file = {
      .whole = {
          .model_id = json.at("model_id"),
          .kv_types = json.at("kv_types"),
          .nvm4_levels = json.at("nvm4_levels").get<std::vector<float>>()}};
  for (const Json& layer : json.at("layers")) {
    file.numbers.push_back(layer.at("number"));
    file.whole.layers.push_back({.head_dim = layer.at("head_dim")});
    for (const Json& head : layer.at("heads")) {
      file.whole.layers.back().heads.push_back(
          {head.at("keys"), head.at("values"), head.at("deletion"),
           json.at("version") == 1 ? 0.0F : head.at("lookup").get<float>()});
    }
  }
  return file;
}

}  // namespace

Profile ProfileFile::For(std::span<const int> layers) const {
  const std::vector<std::string> types = absl::StrSplit(whole.kv_types, ',');
  Profile part = {.model_id = whole.model_id, .nvm4_levels = whole.nvm4_levels};
  for (const int number : layers) {
    const size_t index = std::ranges::find(numbers, number) - numbers.begin();
    if (index == numbers.size()) continue;
    part.layers.push_back(whole.layers[index]);
    if (whole.kv_types.empty()) continue;
    absl::StrAppend(&part.kv_types, part.kv_types.empty() ? "" : ",",
                    types[std::min(index, types.size() - 1)]);
  }
  return part;
}

absl::StatusOr<ProfileFile> ReadProfile(const std::string& path) {
  KVTIDE_ASSIGN_OR_RETURN(const MappedFile mapping, MappedFile::Open(path));
  if (std::ssize(mapping.bytes()) > kMostBytes) {
    return absl::InvalidArgumentError(
        "it is over the limit of 64 MiB for a profile");
  }
  KVTIDE_ASSIGN_OR_RETURN(const Json json, ParseJson(mapping.bytes()));
  if (Member(json, "format") != "kvtide-profile") {
    return absl::InvalidArgumentError(
        "it is not a profile; make one with kvtide calibrate");
  }
  if (Member(json, "version") != 1 && Member(json, "version") != 2) {
    return absl::UnimplementedError(absl::StrCat(
        "the profile is of version ", Excerpt(Member(json, "version")),
        ", but this kvtide reads 1 and 2; use a newer kvtide"));
  }
  try {
    ProfileFile file = FromJson(json);
    file.source = mapping;
    return file;
  } catch (const Json::exception& error) {
    const std::string what = error.what();
    return absl::InvalidArgumentError(
        absl::StrCat("the profile is damaged:", what.substr(what.find(' '))));
  }
}

}  // namespace kvtide::replay
