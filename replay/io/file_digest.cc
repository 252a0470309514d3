// Apart from files.cc, so that only what needs a digest needs OpenSSL.

#include <cstddef>
#include <string>

#include "base/system.h"
#include "replay/io/files.h"
#include "replay/io/sha256.h"

namespace kvtide::replay {

std::string MappedFile::Sha256() const {
  constexpr size_t kPieceBytes = size_t{4} << 20;
  Hasher hasher;
  for (size_t start = 0; start < size_; start += kPieceBytes) {
    const absl::string_view piece = bytes().substr(start, kPieceBytes);
    hasher.Add(piece);
    system::DiscardPages(data_.get() + start, piece.size());
  }
  return hasher.Finish();
}

}  // namespace kvtide::replay
