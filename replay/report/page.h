#ifndef KVTIDE_REPLAY_REPORT_PAGE_H_
#define KVTIDE_REPLAY_REPORT_PAGE_H_

#include <span>
#include <string>

#include "kvtide/v1/verdict.pb.h"
#include "replay/replay.h"
#include "replay/trace.h"

namespace kvtide::replay {

// One HTML page that needs no script and no other file.
class Page {
 public:
  // `reports` has one for each budget of the replay.
  void Add(std::span<const v1::Report> reports, const Trace& trace,
           const Replayed& replayed);
  // For a trace that was not replayed.
  void Add(std::span<const v1::Report> reports);

  std::string Html() const;

 private:
  std::string body_;
};

}  // namespace kvtide::replay

#endif  // KVTIDE_REPLAY_REPORT_PAGE_H_
