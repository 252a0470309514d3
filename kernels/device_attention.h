// How a back end attends if the pages are in a device's memory.

#ifndef KVTIDE_KERNELS_DEVICE_ATTENTION_H_
#define KVTIDE_KERNELS_DEVICE_ATTENTION_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/attention.h"
#include "kernels/device_table.h"
#include "kernels/tokens.h"

namespace kvtide::kernels {

// Changes to one head's table, which are made in the order of these fields.
struct TableEdit {
  TableRef before;
  bool is_new = false;  // The root is yet to be cleared.
  // Takes the places from `first_segment` on.
  int first_segment = 0;
  std::span<TableEntry* const> segments;
  // Each replaces the entry at its position, but for what that has drawn. One
  // with no tokens erases it. No two have the same position.
  std::span<const TableEntry> changed;
  std::span<const TableEntry> added;  // At the end.
};

// Reads the exact pages that lie where a device cannot.
class PageReader {
 public:
  virtual ~PageReader() = default;

  // Nothing if it is lost. The bytes last until the next call.
  virtual std::optional<std::span<const std::byte>> Read(int head,
                                                         int64_t position) = 0;
};

struct RecallOptions {
  // The most windows that a block of queries recalls in one head; 0 for none.
  int most_windows = 0;
  int most_demand = 0;           // See eviction::Window.
  Format format = Format::kF16;  // Of exact pages.
  // If there is one, entries have no exact pages, and the step waits for the
  // device to tell which it wants.
  PageReader* reader = nullptr;
};

// Causal attention of one sequence in one layer. The tables must already list
// the windows that its tokens begin. The tokens that belong to a window begun
// earlier are stored in that window's pages.
struct LayerJob {
  const AttentionSpec* spec = nullptr;
  Tokens queries;
  KeyValues fresh;
  MutableTokens output;
  std::span<const float> sink_logits;  // [query heads], or empty.
  int64_t position = 0;                // Of the first query.
  std::span<const TableRef> tables;    // By KV head.
  // The entries of each kind in all the tables. Only whether a count is 0 need
  // be exact.
  std::array<int, kKinds> kinds{};
  // The format of all the pages of the plain kind, if they have only one.
  std::optional<Format> plain_format;
  RecallOptions recall;
};

// The rules for calls are those of Backend.
class DeviceAttention {
 public:
  using Take = absl::FunctionRef<void(
      int table, const HeadTotals& totals,
      const std::array<float, kInputs>& magnitudes, std::span<const Drawn>)>;

  virtual ~DeviceAttention() = default;

  virtual void Edit(std::span<const TableEdit> edits) = 0;
  virtual void Attend(std::span<const LayerJob> jobs) = 0;
  // Waits for the device, and then shows each table's statistics, in order.
  // `take` must not call the back end.
  virtual void Collect(std::span<const TableRef> tables, Take take) = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_DEVICE_ATTENTION_H_
