#include "kernels/cuda/device_table.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/half.h"

namespace kvtide::kernels::cuda {
namespace {

constexpr int kMostPassingWindows = 2;

size_t SumsBytes(const HeadReport& report) {
  return RoundUp(sizeof(HeadTotals) + std::span(report.windows).size_bytes(),
                 alignof(HeadTotals));
}

// All but the last view, and the stored part of its window.
int Lasting(const AttentionSpec& spec, std::span<const WindowView> views) {
  const auto last = static_cast<int>(views.size()) - 1;
  const bool in_two_parts =
      last > 0 && views[last - 1].position >= spec.sink_tokens &&
      (views[last - 1].position - spec.sink_tokens) / spec.window_tokens ==
          (views[last].position - spec.sink_tokens) / spec.window_tokens;
  return in_two_parts ? last - 1 : last;
}

}  // namespace

DeviceTable::DeviceTable(WorkQueue& queue, int64_t& total_bytes,
                         std::span<const HeadJob> heads)
    : queue_(queue), heads_(heads.size()), memory_(queue, total_bytes, 0) {
  std::vector<WindowView> views;
  size_t sums_bytes = 0;
  for (size_t h = 0; h < heads.size(); ++h) {
    const size_t first = views.size();
    views.resize(first + heads[h].windows->size());
    const std::span own = std::span(views).subspan(first);
    heads[h].windows->View(0, own);
    DeviceHead& head = heads_[h];
    head.lasting = Lasting(*heads[h].spec, own);
    head.windows.resize(head.lasting + kMostPassingWindows);
    for (size_t w = 0; w < head.windows.size(); ++w) {
      head.positions.push_back(
          static_cast<int32_t>(own[std::min(w, own.size() - 1)].position));
    }
    views.resize(first + head.lasting);
    sums_bytes += SumsBytes(head);
  }
  sums_.resize(sums_bytes);
  std::vector<std::byte> image(sums_bytes);
  const auto view_bytes = std::as_bytes(std::span(views));
  image.insert(image.end(), view_bytes.begin(), view_bytes.end());
  memory_.Grow(std::ssize(image));
  if (!queue_.status().ok()) return;
  queue_.Upload(memory_.data(), image);

  std::byte* sums = memory_.data();
  const auto* windows = reinterpret_cast<WindowView*>(sums + sums_bytes);
  for (DeviceHead& head : heads_) {
    head.device_totals = reinterpret_cast<HeadTotals*>(sums);
    head.device_masses =
        reinterpret_cast<WindowMass*>(sums + sizeof(HeadTotals));
    head.device_windows = std::exchange(windows, windows + head.lasting);
    sums += SumsBytes(head);
  }
}

void DeviceTable::Bind(std::span<HeadJob> heads) {
  for (size_t h = 0; h < heads.size(); ++h) heads[h].report = &heads_[h];
}

void DeviceTable::Close() {
  queue_.Download(sums_, memory_.data());
  memory_.Release();
}

std::vector<HeadReport> DeviceTable::TakeReports() {
  std::vector<HeadReport> reports;
  const std::byte* sums = sums_.data();
  for (HeadReport& head : heads_) {
    head.totals = LoadAt<HeadTotals>(sums, 0);
    std::memcpy(head.windows.data(), sums + sizeof(HeadTotals),
                std::span(head.windows).size_bytes());
    sums += SumsBytes(head);
    reports.push_back(std::move(head));
  }
  return reports;
}

}  // namespace kvtide::kernels::cuda
