// A device keeps its own copy of each sequence's page table, with the attention
// that each window has drawn. The host sends only what changes in it, so a step
// costs the host the same at any length. All of this is plain data.

#ifndef KVTIDE_KERNELS_DEVICE_TABLE_H_
#define KVTIDE_KERNELS_DEVICE_TABLE_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/formats/tide_layout.h"
#include "kernels/page.h"

namespace kvtide::kernels {

// What attention adds to a window's entry.
struct Drawn {
  float mass = 0;
  float far_square = 0;
  uint16_t demand = 0;
  uint16_t recalls = 0;  // Since it was last collected.
};

// A window, or a page of sinks. If it begins among a step's own tokens, its
// rows are the caller's, and it need have no pages.
struct alignas(16) TableEntry {
  int32_t position = 0;
  uint8_t tokens = 0;  // When it is full.
  Format key_format = Format::kF32;
  Format value_format = Format::kF32;
  // Its hot keys and then values, in pinned memory; or null.
  const std::byte* exact = nullptr;
  std::byte* key_codes = nullptr;
  std::byte* key_scales = nullptr;
  std::byte* value_codes = nullptr;
  std::byte* value_scales = nullptr;
  // It is recalled if a query head gives it more than this share; if 0, never.
  float recall_share = 0;
  Drawn drawn;
};

// Tables are made of equal segments, so that they fit any extent.
inline constexpr int kSegmentBytes = 8 << 10;
inline constexpr int kSegmentEntries = kSegmentBytes / sizeof(TableEntry);
inline constexpr int kMostSegments = 960;

// The first segment of a KV head's table.
struct TableRoot {
  HeadTotals totals;  // Since they were last collected.
  // In a layer's first head: the largest magnitude of each input so far, as the
  // bits of a float, if it was NaN or too large for f16.
  std::array<uint32_t, kInputs> magnitudes{};
  std::array<TableEntry*, kMostSegments> segments;
};
static_assert(sizeof(TableRoot) <= kSegmentBytes);

// Its entries are in order of position, and a *slot* is a place among them.
struct TableRef {
  TableRoot* root = nullptr;
  int entries = 0;
};

// Windows are attended apart according to the bases of their two pages, which
// is their *kind*.
inline constexpr int kRotatedKeys = 1;
inline constexpr int kRotatedValues = 2;
inline constexpr int kPlainKind = 0;
inline constexpr int kCodedKind = kRotatedKeys | kRotatedValues;
inline constexpr int kKinds = 4;

constexpr int KindOf(Format keys, Format values) {
  return (IsTide(keys) ? kRotatedKeys : 0) |
         (IsTide(values) ? kRotatedValues : 0);
}

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_DEVICE_TABLE_H_
