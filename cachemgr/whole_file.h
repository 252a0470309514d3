// Internal: for the project's own programs too.

#ifndef KVTIDE_CACHEMGR_WHOLE_FILE_H_
#define KVTIDE_CACHEMGR_WHOLE_FILE_H_

#include <sys/types.h>

#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace kvtide {

// Takes the next bytes of a stream.
using ByteSink = absl::FunctionRef<absl::Status(absl::string_view)>;

struct FileToWrite {
  std::string path;
  std::string name;  // What errors call it.
  mode_t mode = 0;   // Before the umask.
  // If there is one, it is given the last step, which puts the file in place.
  std::function<absl::Status(absl::FunctionRef<absl::Status()>)> commit;
};

// Writes what `fill` gives to its sink. Once this succeeds the file is on the
// disk; until then, and if it fails, the path is as it was. A link stays one,
// and its target is written. A pipe, a device or a folder is refused. A crash
// may leave a file beside it whose name begins with kPartialPrefix.
absl::Status WriteWholeFile(const FileToWrite& file,
                            absl::FunctionRef<absl::Status(ByteSink)> fill);

// "cannot VERB NAME: CAUSE", for the error number `error`.
absl::Status FileError(absl::string_view verb, absl::string_view name,
                       int error);
// Tells such a status from a cache's own, which may have the same code.
bool IsFileError(const absl::Status& status);

}  // namespace kvtide

#endif  // KVTIDE_CACHEMGR_WHOLE_FILE_H_
