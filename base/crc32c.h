// CRC-32C (Castagnoli). The Abseil of Debian 12 has none, and the library needs
// nothing but Abseil.

#ifndef KVTIDE_BASE_CRC32C_H_
#define KVTIDE_BASE_CRC32C_H_

#include <array>
#include <cstdint>
#include <cstring>

#include "absl/strings/string_view.h"

namespace kvtide {

inline uint32_t Crc32c(absl::string_view bytes) {
  // Table n gives the effect of a byte that has n more after it.
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit)
          crc = crc >> 1 ^ (crc & 1) * 0x82f63b78;
        table[byte] = crc;
      }
    }
    return tables;
  }();
  uint32_t crc = UINT32_MAX;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    word ^= crc;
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
