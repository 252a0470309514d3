#ifndef KVTIDE_BASE_DESCRIPTOR_H_
#define KVTIDE_BASE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace kvtide {

// Owns a file descriptor, which may be -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (valid()) close(number_);
  }

  bool valid() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace kvtide

#endif  // KVTIDE_BASE_DESCRIPTOR_H_
