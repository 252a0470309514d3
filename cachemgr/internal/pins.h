// Sets of pinned windows, as ordered ranges that lie apart.

#ifndef KVTIDE_CACHEMGR_INTERNAL_PINS_H_
#define KVTIDE_CACHEMGR_INTERNAL_PINS_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace kvtide::internal {

// The windows [first, end).
struct WindowRange {
  int32_t first = 0;
  int32_t end = 0;
};

using Pins = std::span<const WindowRange>;

inline std::vector<WindowRange> WithPin(Pins pins, WindowRange added) {
  std::vector<WindowRange> result;
  for (const WindowRange& pin : pins) {
    if (pin.end < added.first || pin.first > added.end) {
      result.push_back(pin);
    } else {
      added = {std::min(pin.first, added.first), std::max(pin.end, added.end)};
    }
  }
  result.insert(std::partition_point(result.begin(), result.end(),
                                     [&](const WindowRange& pin) {
                                       return pin.first < added.first;
                                     }),
                added);
  result.shrink_to_fit();
  return result;
}

inline std::vector<WindowRange> WithoutPin(Pins pins, WindowRange removed) {
  std::vector<WindowRange> result;
  for (const WindowRange& pin : pins) {
    if (pin.first < removed.first)
      result.push_back({pin.first, std::min(pin.end, removed.first)});
    if (pin.end > removed.end)
      result.push_back({std::max(pin.first, removed.end), pin.end});
  }
  result.shrink_to_fit();
  return result;
}

inline int64_t CountPinned(Pins pins, WindowRange range) {
  int64_t count = 0;
  for (const WindowRange& pin : pins) {
    count += std::max(
        0, std::min(pin.end, range.end) - std::max(pin.first, range.first));
  }
  return count;
}

inline int64_t PinBytes(Pins pins) {
  return static_cast<int64_t>(pins.size_bytes());
}

}  // namespace kvtide::internal

#endif  // KVTIDE_CACHEMGR_INTERNAL_PINS_H_
