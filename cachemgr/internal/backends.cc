#include "cachemgr/internal/backends.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device.h"
#include "kernels/isa.h"

namespace kvtide::internal {

absl::StatusOr<const kernels::Isa*> ChooseIsa(const std::string& name) {
  std::string known;
  for (const kernels::Isa* isa : kernels::SupportedIsas()) {
    if (name.empty() || name == isa->name) return isa;
    absl::StrAppend(&known, known.empty() ? "" : ", ", isa->name);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("kernels is \"", absl::Utf8SafeCEscape(name),
                   "\", but this processor runs only: ", known));
}

absl::StatusOr<std::unique_ptr<kernels::Backend>> MakeBackend(
    const PoolOptions& options, kernels::Lender lender) {
  if (options.device == "cpu") {
    KVTIDE_ASSIGN_OR_RETURN(const auto* isa, ChooseIsa(options.kernels));
    return std::make_unique<kernels::CpuBackend>(
        *isa, options.threads > 0 ? options.threads : kernels::DefaultThreads(),
        std::move(lender));
  }
  const std::string given =
      absl::StrCat("device is \"", absl::Utf8SafeCEscape(options.device), "\"");
  absl::string_view number = options.device;
  int index = 0;
  if (number != "cuda" && !(absl::ConsumePrefix(&number, "cuda:") &&
                            absl::SimpleAtoi(number, &index) && index >= 0)) {
    return absl::InvalidArgumentError(given +
                                      ", but must be cpu, cuda or cuda:N");
  }
  if (!options.kernels.empty() && options.kernels != "cuda") {
    return absl::InvalidArgumentError(
        given + ", which has only the cuda kernels; leave kernels unset");
  }
  if (lender) {
    return absl::InvalidArgumentError(given + ", which borrows no threads");
  }
  auto device = kernels::cuda::OpenDevice(index);
  if (!device.ok()) {
    return absl::UnavailableError(
        absl::StrCat(given, ", but ", device.status().message()));
  }
  return kernels::cuda::MakeBackend(*std::move(device));
}

}  // namespace kvtide::internal
