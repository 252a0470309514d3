#ifndef KVTIDE_LLAMA_TEAM_H_
#define KVTIDE_LLAMA_TEAM_H_

#include <cstdint>

#include "llama/ggml.h"

namespace kvtide::llama {

// Runs kvtide's work on ggml's threads, as a graph of one operation. Those spin
// between ggml's own graphs, so any other threads would compete with them.
class Team {
 public:
  Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  void set_threads(int threads) { threads_ = threads; }

  // A kvtide_run_function, whose context is a Team.
  static void Run(void* team, int32_t threads, void (*work)(void*),
                  void* argument);

 private:
  ggml::Backend* const cpu_;
  ggml::SetThreads* const set_threads_;
  ggml::Context* const context_;
  ggml::Graph* const graph_;
  int threads_ = 1;
  int wanted_ = 1;
  void (*work_)(void*) = nullptr;
  void* argument_ = nullptr;
};

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_TEAM_H_
