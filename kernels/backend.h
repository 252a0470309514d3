// The one seam between the cache manager and the memory that holds its pages.

#ifndef KVTIDE_KERNELS_BACKEND_H_
#define KVTIDE_KERNELS_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/attention.h"
#include "kernels/page.h"
#include "kernels/tokens.h"

namespace kvtide::kernels {

// Codes the rows of one page into another: an append, a demotion, a promotion
// or a read, as the two formats imply.
struct Transcoding {
  Page from;
  Page to;
  PageShape shape;
};

struct BlockCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t bytes = 0;
};

struct WindowMoments {
  float key_variance = 0;  // About the window's mean key; mean over channels.
  float value_energy = 0;  // Mean of v^2.
};

struct Measurement {
  const AttentionSpec* spec = nullptr;
  WindowView window;  // Hot.
  WindowMoments* result = nullptr;
};

// Calls take effect in order. The items of one call may run in any order, so
// none may write what another reads or writes. Not thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::string_view name() const = 0;

  // Memory, aligned to 64 bytes, that costs nothing until it is written.
  virtual absl::StatusOr<std::byte*> Allocate(int64_t bytes) = 0;
  virtual void Free(std::byte* memory, int64_t bytes) = 0;
  // Says that the contents of a part of an allocation are no longer needed.
  virtual void Discard(std::byte* memory, int64_t bytes) = 0;

  // The largest absolute value in `rows`; NaN if any is NaN.
  virtual float Magnitude(const Tokens& rows) = 0;

  virtual void Attend(std::span<const HeadJob> jobs) = 0;
  virtual void Measure(std::span<const Measurement> measurements) = 0;
  virtual void Transcode(std::span<const Transcoding> moves) = 0;
  virtual void Copy(std::span<const BlockCopy> copies) = 0;

  // The reports of Attend and the results of Measure may be read once this many
  // further calls of Attend have been made, or after Synchronize. Their memory
  // must live until then.
  virtual int report_lag() const = 0;
  virtual void Synchronize() = 0;

  // The working memory that the back end holds between calls.
  virtual int64_t scratch_bytes() const = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_BACKEND_H_
