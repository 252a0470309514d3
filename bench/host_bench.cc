// The host's share of the work on a GPU, over a device that does nothing. The
// driver's time for each launch and copy is therefore not in it.

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "bench/device_workload.h"
#include "bench/idle_device.h"
#include "bench/seconds.h"

namespace kvtide::bench {
namespace {

constexpr int kLayers = 32;
constexpr int kBatch = 16;
constexpr int kRounds = 5;
constexpr int kSteps = 64;  // Two routings of each sequence.

class Table {
 public:
  Table() {
    absl::PrintF("%-44s %10s %9s %7s %10s %13s %6s\n", "", "host", "launches",
                 "copies", "KiB copied", "KiB collected", "waits");
  }

  DeviceCounts& counts() { return counts_; }

  // Prints the median time of `work`, times `scale`, and its counts for each of
  // its `steps`.
  absl::Status Row(const std::string& name, int steps, double scale,
                   const char* unit, absl::FunctionRef<absl::Status()> work) {
    std::vector<double> times;
    absl::Status status;
    for (int round = 0; round < kRounds; ++round) {
      counts_ = {};
      const double seconds = Seconds([&] { status.Update(work()); });
      times.push_back(seconds - counts_.seconds);
    }
    KVTIDE_RETURN_IF_ERROR(status);
    std::ranges::sort(times);
    const auto each = [&](int64_t count) {
      return static_cast<double>(count) / steps;
    };
    absl::PrintF("%-44s %7.3g %-2s %9.1f %7.1f %10.1f %13.1f %6.2f\n", name,
                 times[kRounds / 2] * scale, unit, each(counts_.launches),
                 each(counts_.copies), each(counts_.copied_bytes) / 1024,
                 each(counts_.collected_bytes) / 1024, each(counts_.waits));
    return absl::OkStatus();
  }

 private:
  DeviceCounts counts_;
};

absl::Status Run() {
  std::cout << "Counts are for one step or chunk in one layer.\n";
  Table table;
  KVTIDE_ASSIGN_OR_RETURN(
      DeviceWorkload work,
      DeviceWorkload::Create(NewIdleDevice(table.counts()), kLayers));
  for (const int chunk : {512, 2048, DeviceWorkload::kLongestChunk}) {
    KVTIDE_RETURN_IF_ERROR(
        table.Row(absl::StrCat("the prompt, in chunks of ", chunk),
                  DeviceWorkload::kTokens / chunk * kLayers, 1, "s",
                  [&] { return work.AddSequence(chunk); }));
  }
  while (std::ssize(work.sequences()) < kBatch) {
    KVTIDE_RETURN_IF_ERROR(work.AddSequence(2048));
  }
  KVTIDE_RETURN_IF_ERROR(work.Decode(kSteps));
  return table.Row("a sequence's token, in a batch of 16", kSteps * kLayers,
                   1e6 / kSteps / kBatch, "us",
                   [&] { return work.Decode(kSteps); });
}

}  // namespace
}  // namespace kvtide::bench

int main() {
  const absl::Status status = kvtide::bench::Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
