#ifndef KVTIDE_KERNELS_WORKSPACE_H_
#define KVTIDE_KERNELS_WORKSPACE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/page.h"

namespace kvtide::kernels {

// Scratch arrays that are reused from call to call, so that a kernel allocates
// nothing once it is warm.
class Workspace {
 public:
  // Gives back, when it ends, the arrays that were taken since it began.
  class Loan {
   public:
    explicit Loan(Workspace& workspace)
        : workspace_(workspace), taken_(workspace.taken_) {}
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() { workspace_.taken_ = taken_; }

   private:
    Workspace& workspace_;
    size_t taken_;
  };

  // An array aligned to 64 bytes, with unspecified contents, valid until
  // Rewind.
  template <typename T>
  T* Take(int64_t count) {
    if (taken_ == buffers_.size()) buffers_.emplace_back();
    std::vector<Line>& buffer = buffers_[taken_++];
    const size_t lines = CeilDiv(count * sizeof(T), sizeof(Line));
    if (buffer.size() < lines) buffer = std::vector<Line>(lines);
    return reinterpret_cast<T*>(buffer.data());
  }

  template <typename T>
  T* TakeFilled(int64_t count, T value) {
    T* array = Take<T>(count);
    std::fill_n(array, count, value);
    return array;
  }

  void Rewind() { taken_ = 0; }

  int64_t bytes() const {
    size_t lines = 0;
    for (const auto& buffer : buffers_) lines += buffer.size();
    return static_cast<int64_t>(lines * sizeof(Line));
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  std::vector<std::vector<Line>> buffers_;
  size_t taken_ = 0;
};

}  // namespace kvtide::kernels

#endif  // KVTIDE_KERNELS_WORKSPACE_H_
