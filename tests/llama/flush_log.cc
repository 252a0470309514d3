// Preloaded into llama.cpp's programs. They print from a thread that they do
// not wait for, so on a busy machine their last words are lost. This waits for
// it.

// Weak, since the programs that start them have no such log.
struct common_log;
[[gnu::weak]] common_log* common_log_main();
[[gnu::weak]] void common_log_pause(common_log* log);

namespace {

[[gnu::destructor]] void FlushLog() {
  if (common_log_main != nullptr) common_log_pause(common_log_main());
}

}  // namespace
