// Pages that own their memory, each part exactly as large as its format says so
// that a sanitizer sees any overrun.

#ifndef KVTIDE_TESTS_SUPPORT_PAGES_H_
#define KVTIDE_TESTS_SUPPORT_PAGES_H_

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/format.h"
#include "kernels/isa.h"
#include "kernels/page.h"

namespace kvtide::test {

class OwnedPage {
 public:
  OwnedPage(kernels::Format format, const kernels::PageShape& shape)
      : format_(format),
        shape_(shape),
        codes_(kernels::BytesOf(format, shape).codes),
        scales_(kernels::BytesOf(format, shape).scales) {}

  // A `coder` is an Isa or a Rig. `rows` is [tokens, dim].
  static OwnedPage Encode(const auto& coder, kernels::Format format,
                          const kernels::PageShape& shape,
                          std::span<const float> rows) {
    OwnedPage source(kernels::Format::kF32, shape);
    const auto bytes = std::as_bytes(rows);
    source.codes_.assign(bytes.begin(), bytes.end());
    return source.As(coder, format);
  }

  OwnedPage As(const auto& coder, kernels::Format format) {
    OwnedPage result(format, shape_);
    Transcode(coder, {page(), result.page(), shape_});
    return result;
  }

  std::vector<float> Decode(const auto& coder) {
    const OwnedPage floats = As(coder, kernels::Format::kF32);
    const auto* first = reinterpret_cast<const float*>(floats.codes_.data());
    return {first, first + shape_.tokens * shape_.dim};
  }

  kernels::Page page() {
    return {codes_.data(), scales_.data(),
            IsHot(format_) ? std::ssize(codes_) / shape_.tokens : 0, format_};
  }
  const std::vector<std::byte>& codes() const { return codes_; }
  const std::vector<std::byte>& scales() const { return scales_; }

 private:
  kernels::Format format_;
  kernels::PageShape shape_;
  std::vector<std::byte> codes_;
  std::vector<std::byte> scales_;
};

}  // namespace kvtide::test

#endif  // KVTIDE_TESTS_SUPPORT_PAGES_H_
