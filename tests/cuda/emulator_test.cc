// The emulator catches the faults that it is there to catch.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "kernels/cuda/cuda_backend.h"
#include "tests/cuda/comparisons.h"
#include "tests/cuda/emulation.h"
#include "tests/cuda/intrinsics.h"
#include "tests/support/caches.h"

namespace kvtide::test {
namespace {

namespace cuda = kernels::cuda;

Rig RigOn(Emulation& emulation) {
  return Rig(cuda::MakeBackend(NewEmulatedDevice(emulation)).value());
}

absl::Status RunEveryKernel(Emulation& emulation) {
  const Rig rig = RigOn(emulation);
  const std::vector<std::function<absl::Status()>> checks = {
      [&] { return CompareAttention(rig, {.formats = {Format::kTide4}}); },
      [&] {
        return CompareAttention(rig, {.key_dim = 256,
                                      .value_dim = 256,
                                      .queries = 9,
                                      .windows = 1,
                                      .hot = Format::kF16});
      },
      [&] { return CompareTableEdits(rig, 400); },
      [&] { return CompareMoments(rig, 64); },
      [&] { return CompareMoves(rig, 64); },
      [&] { return CompareRecall(rig, kMemoryBacking); }};
  for (const auto& check : checks) {
    if (absl::Status status = check(); !status.ok()) return status;
  }
  return absl::OkStatus();
}

TEST(Emulator, CatchesTheRemovalOfEachBarrierInTheKernels) {
  Emulation whole;
  ASSERT_THAT(RunEveryKernel(whole), IsOk());
  EXPECT_EQ(whole.barriers.size(), 15);
  for (const std::string& barrier : whole.barriers) {
    // A race shows only if its reader happens to run first, which is why the
    // comparisons run in every order.
    const auto shows_in = [&](LaneOrder order) {
      Emulation without = {.order = order, .omitted_barrier = barrier};
      return !RunEveryKernel(without).ok();
    };
    EXPECT_TRUE(shows_in(LaneOrder::kRandom) || shows_in(LaneOrder::kReverse) ||
                shows_in(LaneOrder::kForward))
        << barrier;
  }
}

TEST(Emulator, ConvertsAsPtxDoes) {
  EXPECT_EQ(cuda::MakePair<DType::kF16>(-NAN, 65520), 0x7c007fffU);
  EXPECT_EQ(cuda::MakePair<DType::kF16>(65519, -1e9), 0xfc007bffU);
  EXPECT_EQ(cuda::MakePair<DType::kBF16>(NAN, -INFINITY), 0xff807fffU);
  EXPECT_EQ(cuda::Truncate(NAN), 0);
  EXPECT_EQ(cuda::Truncate(1e20F), INT32_MAX);
  EXPECT_EQ(cuda::Truncate(-2.9F), -2);
}

class EmulatorFaults : public testing::Test {
 protected:
  // Has the copy kernel copy within a buffer of 4,096 bytes.
  absl::Status Copy(int from, int to, int bytes) {
    const Buffer buffer = Buffer::Create(rig_.pool(), 4096).value();
    const kernels::BlockCopy copy = {buffer.data() + from, buffer.data() + to,
                                     bytes};
    rig_.backend().Copy({&copy, 1});
    return rig_.pool().Synchronize();
  }

  static auto Faults(const std::string& how) {
    return FailsWith(absl::StatusCode::kInternal, how);
  }

  Emulation emulation_;
  Rig rig_ = RigOn(emulation_);
};

TEST_F(EmulatorFaults, ALaneOutOfBounds) {
  EXPECT_THAT(Copy(0, 2048 + 16, 127 * 16), IsOk());
  EXPECT_THAT(Copy(0, 2048 + 16, 128 * 16),
              Faults("thread 127 is out of bounds"));
}

TEST_F(EmulatorFaults, AMisalignedVector) {
  EXPECT_THAT(Copy(4, 2048, 16), Faults("thread 0 is not aligned to 16"));
}

TEST_F(EmulatorFaults, AnArrayOnTheHost) {
  Cache cache =
      Cache::Create(SmallOptions("adaptive", 200), rig_.pool()).value();
  Random random(0);
  Call call = Call::Gaussian(cache.options().layers[0], 1, random);
  const AttendRequest request = call.For(cache);
  ASSERT_THAT(cache.Attend(0, request.queries, request.fresh,
                           call.output.mutable_view()),
              IsOk());
  EXPECT_THAT(rig_.pool().Synchronize(), Faults("is out of bounds"));
}

TEST_F(EmulatorFaults, ABarrierThatOneThreadMisses) {
  emulation_.kernel = {[](const void*) {
                         if (cuda::Thread() != 70) cuda::SyncBlock();
                       },
                       0};
  EXPECT_THAT(Copy(0, 0, 0), Faults("thread 70 never comes to"));
}

TEST_F(EmulatorFaults, AShuffleThatOneLaneMisses) {
  emulation_.kernel = {[](const void*) {
                         const float value[1] = {};
                         float other[1];
                         if (cuda::Thread() != 33)
                           cuda::ShuffleXor(value, 1, other);
                         cuda::SyncBlock();
                       },
                       0};
  EXPECT_THAT(Copy(0, 0, 0), Faults("thread 33 never comes to a shuffle"));
}

}  // namespace
}  // namespace kvtide::test
