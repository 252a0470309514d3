// What `kvtide probe` or `kvtide calibrate` has measured of one model.

#ifndef KVTIDE_CACHEMGR_PROFILE_H_
#define KVTIDE_CACHEMGR_PROFILE_H_

#include <string>
#include <vector>

namespace kvtide {

// Multiply the errors that the adaptive policy expects in one KV head from
// coding keys, from coding values and from deleting. From 1e-6 to 1e6.
struct HeadWeights {
  bool operator==(const HeadWeights&) const = default;

  float keys = 1;
  float values = 1;
  float deletion = 1;
  // No multiplier, but how sharply the head looks things up when it is asked a
  // question; see docs/design.md. From 0, which is unknown, to 1e6.
  float lookup = 0;
};

struct LayerProfile {
  bool operator==(const LayerProfile&) const = default;

  int head_dim = 0;
  std::vector<HeadWeights> heads;
};

struct Profile {
  // A cache that has another model_id, or other layers, refuses the profile.
  std::string model_id;
  std::vector<LayerProfile> layers;
  std::string kv_types;            // The fixed policy's default.
  std::vector<float> nvm4_levels;  // 16 for values, ascending; or none.
};

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_PROFILE_H_
