#include "llama/team.h"

#include <cstddef>

namespace kvtide::llama {
namespace {

constexpr size_t kGraphBytes = 16 << 10;
constexpr int kEveryThread = -1;

}  // namespace

Team::Team()
    : cpu_(ggml::ggml_backend_init_by_type(ggml::kCpu, nullptr)),
      set_threads_(
          reinterpret_cast<ggml::SetThreads*>(ggml_backend_reg_get_proc_address(
              cpu_->device->registry, ggml::kSetThreads))),
      context_(ggml::ggml_init({.bytes = kGraphBytes})),
      graph_(ggml_new_graph_custom(context_, 4, /*gradients=*/false)) {
  const auto op = [](ggml::Tensor* /*result*/, int thread, int /*threads*/,
                     void* argument) {
    const Team& team = *static_cast<Team*>(argument);
    if (thread < team.wanted_) team.work_(team.argument_);
  };
  ggml_build_forward_expand(
      graph_, ggml_custom_4d(context_, ggml::kF32, 1, 1, 1, 1, nullptr, 0, op,
                             kEveryThread, this));
}

Team::~Team() {
  ggml_free(context_);
  ggml_backend_free(cpu_);
}

void Team::Run(void* team, int32_t threads, void (*work)(void*),
               void* argument) {
  Team& self = *static_cast<Team*>(team);
  self.wanted_ = threads;
  self.work_ = work;
  self.argument_ = argument;
  // All of them, since OpenMP ends the threads that a smaller team leaves out.
  self.set_threads_(self.cpu_, self.threads_);
  if (ggml_backend_graph_compute(self.cpu_, self.graph_) != ggml::kSuccess) {
    work(argument);
  }
}

}  // namespace kvtide::llama
