// kvtide-server

#include <CLI/CLI.hpp>

#include "absl/status/statusor.h"
#include "replay/io/flags.h"
#include "sidecar/serve.h"

namespace kvtide::server {
namespace {

void Define(CLI::App& app, Flags& flags) {
  app.footer(
      "example:\n  kvtide serve --listen unix:kvtide.sock --memory 4GiB "
      "--store snapshots");
  app.add_option("--listen", flags.listen,
                 "unix:PATH or HOST:PORT; may be repeated (default: a socket "
                 "for this user)");
  app.add_option("--memory", flags.memory,
                 "for the sequences' budgets (default: 1GiB)");
  app.add_option("--lease", flags.lease,
                 "the silence that ends a session (default: 30s)");
  app.add_option("--store", flags.store,
                 "a folder or valkey://HOST:PORT (default: none)")
      ->envname("KVTIDE_STORE");
  app.add_option("--store-size", flags.store_size,
                 "the cap on snapshots (default: 16GiB)");
  app.add_option("--ttl", flags.ttl,
                 "how long a snapshot is kept (default: 24h)");
  app.add_option("--backing", flags.backing,
                 "a folder for the exact pages of sequences that ask for "
                 "\"disk\" (default: none)");
  app.add_option("--backing-size", flags.backing_size,
                 "the cap on their backing limits (default: 64GiB)");
  app.add_option("--token-file", flags.token_file,
                 "a file of bearer tokens, one a line");
  auto* certificate =
      app.add_option("--tls-cert", flags.tls_cert, "a PEM file, for TCP");
  certificate->needs(
      app.add_option("--tls-key", flags.tls_key, "its private key")
          ->needs(certificate));
  app.add_option("--metrics", flags.metrics,
                 "for Prometheus, such as 127.0.0.1:9464");
  app.add_option("--threads", flags.pool.threads,
                 "for each session (default: one a processor, at most 8)")
      ->transform(replay::AtLeast(1));
  app.add_option(
      "--kernels", flags.pool.kernels,
      "such as avx2, neon or reference (default: the fastest available)");
}

absl::StatusOr<int> Main(int argc, char** argv) {
  CLI::App app("Hold sequences for serving engines, over gRPC.",
               "kvtide serve");
  Flags flags;
  Define(app, flags);
  return replay::ParseAndRun(app, {argv + 1, argv + argc},
                             [&] { return Serve(flags); });
}

}  // namespace
}  // namespace kvtide::server

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  return kvtide::replay::ExitStatus(kvtide::server::Main(argc, argv));
}
