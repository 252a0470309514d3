#include "python/bindings/arrays.h"

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

namespace kvtide::python {
namespace {

namespace nb = nanobind;

std::string Attribute(nb::handle object, const char* name) {
  return nb::str(nb::getattr(object, name, nb::str("unknown"))).c_str();
}

DType DTypeOf(const char* name, nb::dlpack::dtype dtype, nb::handle object) {
  const auto code = static_cast<nb::dlpack::dtype_code>(dtype.code);
  if (code == nb::dlpack::dtype_code::Bfloat) return DType::kBF16;
  if (code == nb::dlpack::dtype_code::Float) {
    if (dtype.bits == 16) return DType::kF16;
    if (dtype.bits == 32) return DType::kF32;
  }
  throw nb::type_error(
      absl::StrCat(name, " has dtype ", Attribute(object, "dtype"),
                   "; convert it to float32, float16 or bfloat16")
          .c_str());
}

// nanobind would call __dlpack__ itself, but it drops whatever that raises,
// even the KeyboardInterrupt of a Ctrl-C. It is left only the objects that have
// a buffer, and those that refuse.
nb::object Exported(nb::handle object, bool to_write) {
  if (!PyObject_CheckBuffer(object.ptr()) &&
      nb::hasattr(object, "__dlpack__")) {
    try {
      const auto method = object.attr("__dlpack__");
      // Only a capsule with a version can say that it is read-only.
      return to_write ? method(nb::arg("max_version") = nb::make_tuple(1, 0))
                      : method();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_BufferError) &&
          !error.matches(PyExc_TypeError) &&
          !error.matches(PyExc_RuntimeError)) {
        throw;
      }
    }
  }
  return nb::borrow(object);
}

template <typename Array>
Array Import(const char* name, nb::handle object) {
  Array array;
  if (!nb::try_cast(Exported(object, !Array::ReadOnly), array,
                    /*convert=*/false) ||
      !array.is_valid()) {
    throw nb::type_error(
        absl::StrCat(name, " is a ", nb::inst_name(object).c_str(),
                     ", but must be a NumPy or DLPack array of floats")
            .c_str());
  }
  return array;
}

template <typename View, typename Array>
View ViewOf(const char* name, const Array& array, nb::handle object,
            const std::string& device) {
  const DType dtype = DTypeOf(name, array.dtype(), object);
  const auto refuse = [&](const auto&... why) {
    throw nb::value_error(absl::StrCat(name, why...).c_str());
  };
  std::string its_device = "cpu";
  if (array.device_type() == nb::device::cuda::value) {
    its_device = absl::StrCat("cuda:", array.device_id());
  } else if (array.device_type() != nb::device::cpu::value) {
    its_device = Attribute(object, "device");
  }
  if (its_device != device) {
    refuse(" is on device ", its_device, ", but the cache is on ", device,
           "; move it there");
  }
  if (array.ndim() != 3) {
    refuse(" has shape ", Attribute(object, "shape"),
           ", but must have three axes: [tokens, heads, dim]");
  }
  if (array.size() > 0 && array.shape(2) > 1 && array.stride(2) != 1) {
    refuse("'s last axis is not contiguous; pass a contiguous copy");
  }
  const auto extent = [&](size_t axis) {
    return static_cast<int>(std::min<size_t>(array.shape(axis), INT_MAX));
  };
  return {array.data(),   dtype,     static_cast<int64_t>(array.shape(0)),
          extent(1),      extent(2), array.stride(0),
          array.stride(1)};
}

}  // namespace

Tokens BorrowedArrays::Read(const char* name, nb::handle object) {
  held_.push_back(Import<nb::ndarray<nb::ro>>(name, object));
  return ViewOf<Tokens>(name, held_.back(), object, device_);
}

MutableTokens BorrowedArrays::Write(const char* name, nb::handle object) {
  const auto array = Import<nb::ndarray<>>(name, object);
  held_.emplace_back(array);
  return ViewOf<MutableTokens>(name, array, object, device_);
}

}  // namespace kvtide::python
