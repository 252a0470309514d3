#ifndef KVTIDE_REPLAY_IO_SHA256_H_
#define KVTIDE_REPLAY_IO_SHA256_H_

#include <openssl/evp.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/string_view.h"

namespace kvtide::replay {

// SHA-256, from OpenSSL.
class Hasher {
 public:
  Hasher() { Must(EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr)); }

  void Add(absl::string_view bytes) {
    Must(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  }

  // The digest, in lower-case hexadecimal. Call it once.
  std::string Finish() {
    std::array<unsigned char, 32> digest{};
    Must(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
    return absl::BytesToHexString(
        {reinterpret_cast<const char*>(digest.data()), digest.size()});
  }

 private:
  // No input makes these calls fail, and a wrong digest must never get out.
  static void Must(int succeeded) {
    if (succeeded != 1) std::abort();
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{
      EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_IO_SHA256_H_
