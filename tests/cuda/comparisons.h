// The CUDA code against the CPU's, the same on the emulator and on a GPU. They
// need no test framework, so that they build with only nvcc and Abseil.

#ifndef KVTIDE_TESTS_CUDA_COMPARISONS_H_
#define KVTIDE_TESTS_CUDA_COMPARISONS_H_

#include <string>

#include "absl/status/status.h"
#include "tests/support/rig.h"
#include "tests/support/scene.h"

namespace kvtide::test {

// Every move between two formats, in one batch, against the reference.
absl::Status CompareMoves(const Rig& rig, int dim);
absl::Status CompareMoments(const Rig& rig, int dim);

absl::Status CompareAttention(const Rig& rig, const Scene& scene,
                              int misalignment = 0);
// A ragged batch gives the bits that each of its jobs gives alone.
absl::Status CompareBatch(const Rig& rig);

// A prompt and then single tokens through Cache, here and on the CPU.
absl::Status CompareCaches(const Rig& rig, const CacheOptions& options,
                           DType dtype);
// The same, with queries that recall windows from a backing store.
absl::Status CompareRecall(const Rig& rig, const std::string& backing);

// Rounds of random edits, which leave a table so long.
absl::Status CompareTableEdits(const Rig& rig, int entries);

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_CUDA_COMPARISONS_H_
