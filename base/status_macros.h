// Early returns on a Status, which the Abseil of Debian 12 lacks.

#ifndef KVTIDE_BASE_STATUS_MACROS_H_
#define KVTIDE_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define KVTIDE_RETURN_IF_ERROR(expression)                              \
  if (absl::Status kvtide_status = (expression); !kvtide_status.ok()) { \
    return kvtide_status;                                               \
  }                                                                     \
  static_assert(true)

#define KVTIDE_ASSIGN_OR_RETURN(target, expression) \
  KVTIDE_ASSIGN_FROM(KVTIDE_RESULT_NAME(__LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define KVTIDE_ASSIGN_FROM(result, target, expression) \
  auto result = (expression);                          \
  if (!result.ok()) return result.status();            \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define KVTIDE_RESULT_NAME(line) KVTIDE_PASTE(kvtide_result_, line)
#define KVTIDE_PASTE(a, b) a##b

#endif  // KVTIDE_BASE_STATUS_MACROS_H_
