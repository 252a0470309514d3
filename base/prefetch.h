#ifndef KVTIDE_BASE_PREFETCH_H_
#define KVTIDE_BASE_PREFETCH_H_

#include <cstddef>
#include <span>

namespace kvtide {

// Starts to bring `items` into the processor's cache. The processor's own
// prefetcher is slow to notice a stream as short as a page or a table's column.
template <typename T>
void Prefetch(std::span<T> items) {
  constexpr size_t kLineBytes = 64;
  const std::span<const std::byte> bytes = std::as_bytes(items);
  for (size_t at = 0; at < bytes.size(); at += kLineBytes) {
    __builtin_prefetch(&bytes[at], /*rw=*/0, /*locality=*/2);
  }
}

}  // namespace kvtide

#endif  // KVTIDE_BASE_PREFETCH_H_
