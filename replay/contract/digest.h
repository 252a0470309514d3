// The contract's digest: the SHA-256 of a trace as Go's encoding/json writes
// it.

#ifndef KVTIDE_REPLAY_CONTRACT_DIGEST_H_
#define KVTIDE_REPLAY_CONTRACT_DIGEST_H_

#include <string>

#include "kvtide/v1/qevicteval.pb.h"

namespace kvtide::replay {

std::string DigestOfTrace(const v1::ContractRequest& request);
// An absent trace is written as null, and an empty one as [].
std::string DigestOfNoTrace();

// A finite number, and a string of valid UTF-8, as Go writes them.
std::string GoNumber(double value);
std::string GoString(const std::string& text);

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_CONTRACT_DIGEST_H_
