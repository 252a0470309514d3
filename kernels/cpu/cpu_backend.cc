#include "kernels/cpu/cpu_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/prefetch.h"
#include "base/system.h"
#include "kernels/format.h"

namespace kvtide::kernels {
namespace {

// Coding a page takes about as long as this many multiply-adds.
constexpr int64_t kPageOperations = 100'000;

// Pages lie scattered. The caller's rows, which may lie apart, are left out.
void PrefetchPage(const Page& page, const PageShape& shape) {
  const auto [codes, scales] = BytesOf(page.format, shape);
  if (IsHot(page.format) && page.row_bytes * shape.tokens != codes) return;
  Prefetch(std::span(page.codes, codes));
  Prefetch(std::span(page.scales, scales));
}

enum class About { kZero, kChannelMean };

// The mean square of the elements of a hot page.
float MeanSquare(const Isa& isa, const Page& page, const PageShape& shape,
                 About about) {
  float tile[kTileFloats];
  Decode(isa, page, shape, Basis::kPlain, tile);
  const int width = PaddedDim(shape.dim);
  const auto tokens = static_cast<float>(shape.tokens);
  const float share = 1 / tokens;
  float center[kMaxDim] = {};
  if (about == About::kChannelMean) {
    for (int t = 0; t < shape.tokens; ++t) {
      for (int c = 0; c < width; ++c) center[c] += tile[t * width + c] * share;
    }
  }
  float squares[kMaxDim] = {};
  for (int t = 0; t < shape.tokens; ++t) {
    for (int c = 0; c < width; ++c) {
      const float deviation = tile[t * width + c] - center[c];
      squares[c] += deviation * deviation;
    }
  }
  return std::accumulate(squares, squares + width, 0.0F) /
         (tokens * static_cast<float>(shape.dim));
}

}  // namespace

absl::StatusOr<std::byte*> CpuBackend::Allocate(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    const std::error_code error(errno, std::generic_category());
    return absl::ResourceExhaustedError(
        absl::StrCat("the system refused ", bytes, " more bytes of memory (",
                     error.message(), "); lower the budget"));
  }
  return static_cast<std::byte*>(memory);
}

void CpuBackend::Free(std::byte* memory, int64_t bytes) {
  munmap(memory, bytes);
}

void CpuBackend::Discard(std::byte* memory, int64_t bytes) {
  // Only the system's pages that lie wholly inside can go.
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<intptr_t>(memory);
  const int64_t skipped = RoundUp<int64_t>(address, page) - address;
  const int64_t whole = (bytes - skipped) / page * page;
  if (whole > 0) system::DiscardPages(memory + skipped, whole);
}

void CpuBackend::Upload(std::byte* to, std::span<const std::byte> from) {
  std::copy(from.begin(), from.end(), to);
}

void CpuBackend::Download(std::span<std::byte> to, const std::byte* from) {
  std::copy_n(from, to.size(), to.begin());
}

std::optional<float> CpuBackend::Magnitude(const Tokens& rows) {
  // Without their signs, floats order as integers do, and NaN comes last.
  int32_t largest[kMaxQueryDim];
  const int width = PaddedDim(rows.dim);
  std::fill_n(largest, width, 0);
  for (int64_t t = 0; t < rows.tokens; ++t) {
    for (int h = 0; h < rows.heads; ++h) {
      float row[kMaxQueryDim];
      isa_.load_row(rows.Row(t, h), rows.dtype, rows.dim, row);
      for (int c = 0; c < width; ++c) {
        largest[c] =
            std::max(largest[c], std::bit_cast<int32_t>(row[c]) & INT32_MAX);
      }
    }
  }
  return std::bit_cast<float>(*std::max_element(largest, largest + width));
}

void CpuBackend::Attend(std::span<const HeadJob> jobs) {
  std::unique_lock lock(mutex_);
  if (idle_runners_.empty()) idle_runners_.emplace_back(isa_, threads_);
  std::list<AttentionRunner> borrowed;
  borrowed.splice(borrowed.end(), idle_runners_, idle_runners_.begin());
  lock.unlock();
  AttentionRunner& runner = borrowed.front();
  const int64_t bytes_before = runner.scratch_bytes();
  runner.Run(jobs);
  scratch_bytes_ += runner.scratch_bytes() - bytes_before;
  lock.lock();
  idle_runners_.splice(idle_runners_.begin(), borrowed);
}

void CpuBackend::Measure(const AttentionSpec& spec,
                         std::span<const WindowView> windows,
                         std::span<WindowMoments> results) {
  const int64_t count = std::ssize(windows);
  threads_.ParallelFor(count, count * kPageOperations, [&](int64_t i, int) {
    const WindowView& window = windows[i];
    PrefetchPage(window.keys, spec.Shape(Role::kKeys, window));
    PrefetchPage(window.values, spec.Shape(Role::kValues, window));
    results[i] = {MeanSquare(isa_, window.keys, spec.Shape(Role::kKeys, window),
                             About::kChannelMean),
                  MeanSquare(isa_, window.values,
                             spec.Shape(Role::kValues, window), About::kZero)};
  });
}

void CpuBackend::Transcode(std::span<const Transcoding> moves) {
  int64_t tokens = 0;
  for (const Transcoding& move : moves) {
    tokens += move.shape.tokens;
    // Appending a token takes less time than fetching the place for it.
    if (move.shape.tokens == 1) PrefetchPage(move.to, move.shape);
  }
  threads_.ParallelFor(std::ssize(moves),
                       tokens * kPageOperations / kPageTokens,
                       [&](int64_t i, int) {
                         if (i + 1 < std::ssize(moves))
                           PrefetchPage(moves[i + 1].from, moves[i + 1].shape);
                         kernels::Transcode(isa_, moves[i]);
                       });
}

void CpuBackend::Copy(std::span<const BlockCopy> copies) {
  for (const BlockCopy& copy : copies) {
    std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

}  // namespace kvtide::kernels
