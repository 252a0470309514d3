// The one seam between the cache manager and the memory that holds its pages.

#ifndef KVTIDE_KERNELS_BACKEND_H_
#define KVTIDE_KERNELS_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/attention.h"
#include "kernels/device_attention.h"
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

// Calls take effect in order, but on a device only after they return. The items
// of one call may run in any order, so none may write what another reads or
// writes. Thread-safe; the order is that within each thread.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::string_view name() const = 0;  // Of its kernels.
  virtual std::string device() const = 0;
  // The first failure of the device. After one, calls do nothing.
  virtual absl::Status status() const = 0;
  virtual absl::Status CheckSupported(const AttentionSpec& spec,
                                      Format format) const = 0;

  // It has one of these two. With the first, its memory is the host's.
  virtual HostAttention* on_host() { return nullptr; }
  virtual DeviceAttention* on_device() { return nullptr; }

  // Later work follows what is on `stream` now. A stream that cannot be used
  // is refused, which does no harm.
  virtual absl::Status Enter(Stream /*stream*/) { return absl::OkStatus(); }
  // What is put on `stream` later follows all the work so far.
  virtual void Leave(Stream /*stream*/) {}

  // Memory, aligned to 64 bytes.
  virtual absl::StatusOr<std::byte*> Allocate(int64_t bytes) = 0;
  virtual void Free(std::byte* memory, int64_t bytes) = 0;
  // Says that the contents of a part of an allocation are no longer needed.
  virtual void Discard(std::byte* memory, int64_t bytes) = 0;
  // The host's memory, of a kind that a device can read. An upload or a job may
  // read it until the next Synchronize.
  virtual absl::StatusOr<std::byte*> AllocateOnHost(int64_t bytes) = 0;
  virtual void FreeOnHost(std::byte* memory, int64_t bytes) = 0;
  // From the host's memory, and to it. A download is in after Synchronize.
  virtual void Upload(std::byte* to, std::span<const std::byte> from) = 0;
  virtual void Download(std::span<std::byte> to, const std::byte* from) = 0;

  // The largest absolute value in `rows`; NaN if any is NaN. A device would
  // have to be waited for, so it gives nothing, and tells in its tables.
  virtual std::optional<float> Magnitude(const Tokens& rows) = 0;

  // The windows are hot. `results` must live until they are in.
  virtual void Measure(const AttentionSpec& spec,
                       std::span<const WindowView> windows,
                       std::span<WindowMoments> results) = 0;
  virtual void Transcode(std::span<const Transcoding> moves) = 0;
  virtual void Copy(std::span<const BlockCopy> copies) = 0;

  // Names the calls so far, and tells without waiting whether they are done.
  virtual int64_t Mark() { return 0; }
  virtual bool Reached(int64_t /*mark*/) { return true; }
  // Waits for all the calls so far.
  virtual void Synchronize() {}

  // The working memory that the back end holds between calls.
  virtual int64_t scratch_bytes() const = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_BACKEND_H_
