#include "kernels/cuda/device_ledger.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/half.h"

namespace kvtide::kernels::cuda {

DeviceLedger::DeviceLedger(WorkQueue& queue, int64_t& total_bytes,
                           std::span<const HeadJob> heads)
    : queue_(queue), memory_(queue, total_bytes, 0) {
  size_t size = 0;
  for (const HeadJob& job : heads) {
    *job.report = {.windows = std::vector<WindowMass>(job.lasting_windows +
                                                      kMostPassingWindows)};
    heads_.push_back({job.report, static_cast<int64_t>(size)});
    size += RoundUp(
        sizeof(HeadTotals) + std::span(job.report->windows).size_bytes(),
        alignof(HeadTotals));
  }
  reports_.resize(size);
  std::vector<std::byte> image(size);
  for (size_t h = 0; h < heads.size(); ++h) {
    const auto windows =
        std::as_bytes(heads[h].windows.first(heads[h].lasting_windows));
    heads_[h].windows = std::ssize(image);
    image.insert(image.end(), windows.begin(), windows.end());
  }
  memory_.Grow(std::ssize(image));
  queue_.Upload(memory_.data(), image);
}

// The queue may still be due to write into us.
DeviceLedger::~DeviceLedger() {
  if (closed_.has_value()) queue_.Wait(*closed_);
}

void DeviceLedger::Bind(int head, Job& job) const {
  std::byte* totals = memory_.data() + heads_[head].totals;
  job.totals = reinterpret_cast<HeadTotals*>(totals);
  job.masses = reinterpret_cast<WindowMass*>(totals + sizeof(HeadTotals));
  job.lasting_windows =
      reinterpret_cast<WindowView*>(memory_.data() + heads_[head].windows);
}

void DeviceLedger::Close() {
  queue_.Download(reports_, memory_.data());
  closed_ = queue_.Mark();
  memory_.Release();
}

bool DeviceLedger::Deliver() {
  if (!closed_.has_value() || !queue_.Reached(*closed_)) return false;
  for (const Head& head : heads_) {
    const std::byte* totals = &reports_[head.totals];
    std::span<WindowMass> masses = head.report->windows;
    head.report->totals = LoadAt<HeadTotals>(totals, 0);
    std::memcpy(masses.data(), totals + sizeof(HeadTotals),
                masses.size_bytes());
  }
  return true;
}

}  // namespace kvtide::kernels::cuda
