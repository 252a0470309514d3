#include "tests/cuda/block_runner.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace kvtide::test {
namespace {

using boost::context::fiber;
using kernels::cuda::kLanes;

constexpr int kMostWarps = kernels::cuda::kPromptWarps;
constexpr int kMostThreads = kMostWarps * kLanes;
constexpr size_t kStackBytes = 256 << 10;

std::string Name(Site site) {
  const std::string file = site.file;
  return absl::StrCat(file.substr(file.rfind('/') + 1), ":", site.line);
}

enum class State { kReady, kAtWarp, kAtBlock, kDone };

struct Lane {
  fiber self;
  fiber scheduler;
  State state = State::kDone;
  Site site = {"", 0};
};

// The fibers never end, which leaves no stale frames for a sanitizer to see.
class Runner {
 public:
  Runner() {
    for (int t = 0; t < kMostThreads; ++t) {
      // Stacks that all began alike would compete for the same cache lines.
      const auto body = [this, t](fiber&& scheduler) -> fiber {
        [[maybe_unused]] void* volatile offset = __builtin_alloca(t * 320 + 16);
        lanes_[t].scheduler = std::move(scheduler);
        for (;;) {
          code_.function(items_);
          Yield(State::kDone, {"", 0});
        }
      };
      lanes_[t].self =
          fiber(std::allocator_arg,
                boost::context::protected_fixedsize_stack(kStackBytes), body);
    }
  }

  absl::Status Run(const kernels::cuda::KernelCode& code,
                   const kernels::cuda::KernelLaunch& launch,
                   const Allocations& memory, Emulation& emulation) {
    const std::lock_guard lock(mutex_);
    code_ = code;
    items_ = launch.items;
    memory_ = &memory;
    emulation_ = &emulation;
    fault_ = absl::OkStatus();
    barriers_.clear();
    random_.seed(emulation.launches + 1);
    // Exactly as large as it says, so that a sanitizer sees an overrun.
    std::vector<std::byte> shared(code.shared_bytes);
    const auto [across, down, deep] = launch.grid;
    for (int b = 0; b < across * down * deep && fault_.ok(); ++b) {
      std::fill(shared.begin(), shared.end(), std::byte{0xff});
      const int n = emulation.order == LaneOrder::kReverse
                        ? across * down * deep - 1 - b
                        : b;
      running = {.block = {n % across, n / across % down, n / across / down},
                 .shared = shared.data()};
      RunBlock();
    }
    return fault_;
  }

  void Yield(State state, Site site) {
    // After a fault, every thread runs to its end with no more waiting.
    if (!fault_.ok() && state != State::kDone) return;
    Lane& lane = lanes_[running.thread];
    lane.state = state;
    lane.site = site;
    lane.scheduler = std::move(lane.scheduler).resume();
  }

  void Barrier(Site site) {
    auto known = std::find_if(barriers_.begin(), barriers_.end(),
                              [&](const auto& b) { return b.first == site; });
    if (known == barriers_.end()) {
      emulation_->barriers.insert(Name(site));
      known = barriers_.insert(
          known, {site, Name(site) == emulation_->omitted_barrier});
    }
    if (!known->second) Yield(State::kAtBlock, site);
  }

  void Meet(void* operands, void (*run)(void* const*), Site site) {
    operands_[running.thread % kLanes] = operands;
    operation_ = run;
    Yield(State::kAtWarp, site);
  }

  void* Access(const void* address, size_t bytes, size_t alignment) {
    LikelyRange(address) = Holding(*memory_, address, bytes);
    if (LikelyRange(address).end == 0) {
      Fail("is out of bounds");
    } else if (reinterpret_cast<uintptr_t>(address) % alignment != 0) {
      Fail(absl::StrCat("is not aligned to ", alignment, " bytes"));
    } else {
      return const_cast<void*>(address);
    }
    return harmless_.data();
  }

 private:
  void Fail(absl::string_view what) {
    fault_.Update(absl::InternalError(absl::StrCat(
        "the emulated GPU faulted: thread ", running.thread, " ", what)));
  }

  template <size_t N>
  std::array<int, N> Order() {
    std::array<int, N> order{};
    std::iota(order.begin(), order.end(), 0);
    if (emulation_->order == LaneOrder::kReverse) std::ranges::reverse(order);
    if (emulation_->order == LaneOrder::kRandom) {
      std::shuffle(order.begin(), order.end(), random_);
    }
    return order;
  }

  // Whether those threads wait at `state`. If one does, all must, in one place.
  bool AllWait(int first, int count, State state) {
    const auto lanes = std::span(lanes_).subspan(first, count);
    const auto one = std::ranges::find(lanes, state, &Lane::state);
    if (one == lanes.end()) return false;
    const Site site = one->site;
    for (int i = 0; i < count; ++i) {
      if (lanes[i].state == state && lanes[i].site == site) {
        lanes[i].state = State::kReady;
        continue;
      }
      running.thread = first + i;
      Fail(absl::StrCat("never comes to ", Name(site), ": a deadlock"));
    }
    return fault_.ok();
  }

  void Resume(int thread) {
    running.thread = thread;
    lanes_[thread].self = std::move(lanes_[thread].self).resume();
  }

  void RunWarp(int warp) {
    // One order serves until the next barrier of the block.
    const std::array<int, kLanes> order = Order<kLanes>();
    for (;;) {
      for (const int lane : order) Resume(warp * kLanes + lane);
      if (!AllWait(warp * kLanes, kLanes, State::kAtWarp)) return;
      operation_(operands_.data());
    }
  }

  void RunBlock() {
    for (int t = 0; t < code_.threads; ++t) lanes_[t].state = State::kReady;
    do {
      for (const int warp : Order<kMostWarps>()) {
        if (warp * kLanes < code_.threads) RunWarp(warp);
      }
    } while (AllWait(0, code_.threads, State::kAtBlock));
    for (int t = 0; t < code_.threads; ++t) {
      if (lanes_[t].state != State::kDone) Resume(t);
    }
  }

  std::mutex mutex_;
  std::array<Lane, kMostThreads> lanes_;
  std::array<void*, kLanes> operands_{};  // Of the warp that is running.
  void (*operation_)(void* const* lanes) = nullptr;
  kernels::cuda::KernelCode code_ = {};
  const void* items_ = nullptr;
  const Allocations* memory_ = nullptr;
  Emulation* emulation_ = nullptr;
  absl::Status fault_;
  std::vector<std::pair<Site, bool>> barriers_;  // And whether each is omitted.
  std::mt19937_64 random_;
  alignas(64) std::array<std::byte, 8192> harmless_{};
};

Runner& TheRunner() {
  static auto* const runner = new Runner;
  return *runner;
}

}  // namespace

RunningThread running;

Range Holding(const Allocations& allocations, const void* address,
              size_t bytes) {
  auto after = allocations.upper_bound(reinterpret_cast<uintptr_t>(address));
  if (after == allocations.begin()) return {};
  const Range range = (--after)->second;
  return range.Holds(address, bytes) ? range : Range();
}

absl::Status RunKernel(const kernels::cuda::KernelCode& code,
                       const kernels::cuda::KernelLaunch& launch,
                       const Allocations& memory, Emulation& emulation) {
  return TheRunner().Run(code, launch, memory, emulation);
}

void WaitForBlock(Site site) { TheRunner().Barrier(site); }

void WaitForWarp(void* operands, void (*run)(void* const* lanes), Site site) {
  TheRunner().Meet(operands, run, site);
}

void* Access(const void* address, size_t bytes, size_t alignment) {
  return TheRunner().Access(address, bytes, alignment);
}

}  // namespace kvtide::test
