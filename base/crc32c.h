// CRC-32C (Castagnoli). The Abseil of Debian 12 has none, and the library needs
// nothing but Abseil.

#ifndef KVTIDE_BASE_CRC32C_H_
#define KVTIDE_BASE_CRC32C_H_

#include <array>
#include <cstdint>
#include <cstring>

#include "absl/strings/string_view.h"

namespace kvtide {
namespace crc32c_internal {

// Table n gives the effect of a byte that has n more after it.
inline constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78;
      table[byte] = crc;
    }
  }
  return tables;
}();

inline uint64_t TakeWord(absl::string_view& bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), sizeof(word));
  bytes.remove_prefix(sizeof(word));
  return word;
}

#if defined(__x86_64__)
__attribute__((target("sse4.2"))) inline uint32_t AddWordsInHardware(
    uint64_t crc, absl::string_view& bytes) {
  while (bytes.size() >= 8) crc = __builtin_ia32_crc32di(crc, TakeWord(bytes));
  return crc;
}
#endif

}  // namespace crc32c_internal

// `so_far` is the checksum of the bytes that came before these.
inline uint32_t Crc32c(absl::string_view bytes, uint32_t so_far = 0) {
  using crc32c_internal::kTables;
  uint32_t crc = ~so_far;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) {
    crc = crc32c_internal::AddWordsInHardware(crc, bytes);
  }
#endif
  while (bytes.size() >= 8) {
    const uint64_t word = crc32c_internal::TakeWord(bytes) ^ crc;
    crc = 0;
    for (int i = 0; i < 8; ++i) crc ^= kTables[7 - i][word >> 8 * i & 0xff];
  }
  for (const char byte : bytes) {
    crc = crc >> 8 ^ kTables[0][(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  }
  return ~crc;
}

}  // namespace kvtide

#endif  // KVTIDE_BASE_CRC32C_H_
