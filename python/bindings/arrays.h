#ifndef KVTIDE_PYTHON_BINDINGS_ARRAYS_H_
#define KVTIDE_PYTHON_BINDINGS_ARRAYS_H_

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

#include "kernels/tokens.h"

namespace kvtide::python {

// Views of NumPy and DLPack arrays, valid while this object lives. An array of
// the wrong kind raises TypeError or ValueError, with `name` in the message.
class BorrowedArrays {
 public:
  Tokens Read(const char* name, nanobind::handle object);
  MutableTokens Write(const char* name, nanobind::handle object);

 private:
  std::vector<nanobind::ndarray<nanobind::ro>> held_;
};

}  // namespace kvtide::python

#endif  // KVTIDE_PYTHON_BINDINGS_ARRAYS_H_
