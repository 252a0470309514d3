#ifndef KVTIDE_PYTHON_BINDINGS_ARRAYS_H_
#define KVTIDE_PYTHON_BINDINGS_ARRAYS_H_

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <string>
#include <utility>
#include <vector>

#include "kernels/tokens.h"

namespace kvtide::python {

// Views of NumPy and DLPack arrays, valid while this object lives. An array of
// the wrong kind raises TypeError or ValueError, with `name` in the message.
class BorrowedArrays {
 public:
  // The arrays must all be on `device`, such as "cuda:0".
  explicit BorrowedArrays(std::string device) : device_(std::move(device)) {}

  Tokens Read(const char* name, nanobind::handle object);
  MutableTokens Write(const char* name, nanobind::handle object);

 private:
  std::string device_;
  std::vector<nanobind::ndarray<nanobind::ro>> held_;
};

}  // namespace kvtide::python

#endif  // KVTIDE_PYTHON_BINDINGS_ARRAYS_H_
