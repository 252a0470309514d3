// Names for the machine on which a latency was observed. None is empty.

#ifndef KVTIDE_REPLAY_HOST_H_
#define KVTIDE_REPLAY_HOST_H_

#include <string>

namespace kvtide::replay {

std::string HostPlatform();  // Such as "Linux x86_64".
// The processor's model, after the name of the pool's device if that is a GPU.
std::string HostDevice(const std::string& device);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_HOST_H_
