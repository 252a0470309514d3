// kvtide-server

#include <CLI/CLI.hpp>

#include "absl/status/statusor.h"
#include "replay/io/flags.h"
#include "sidecar/grpc_server.h"
#include "sidecar/log.h"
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
  app.add_option(
         "--store", flags.store.where,
         "a folder, valkey://HOST:PORT, or valkeys:// for TLS (default: none)")
      ->envname("KVTIDE_STORE");
  app.add_option(
      "--store-ca-file", flags.store.ca_file,
      "the certificates that vouch for Valkey (default: the system's)");
  auto* own = app.add_option("--store-cert", flags.store.certificate_file,
                             "a PEM file to show to Valkey");
  own->needs(
      app.add_option("--store-key", flags.store.key_file, "its private key")
          ->needs(own));
  app.add_flag("--store-may-evict", flags.store.may_evict,
               "accept a Valkey that drops keys when it is full");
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
  app.add_option(
      "--tenant-quota", flags.tenant_quota,
      "for each token, such as memory=1GiB,store=4GiB (default: none)");
  auto* certificate =
      app.add_option("--tls-cert", flags.tls_cert, "a PEM file, for TCP");
  certificate->needs(
      app.add_option("--tls-key", flags.tls_key, "its private key")
          ->needs(certificate));
  app.add_flag("--public-metrics", flags.public_metrics,
               "let --metrics listen beyond loopback")
      ->needs(app.add_option("--metrics", flags.metrics,
                             "for Prometheus, such as 127.0.0.1:9464"));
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
  std::string address;
  const auto* probe = app.add_option("--probe", address,
                                     "only ask whether a server answers at "
                                     "this address, and exit with 0 or 1");
  return replay::ParseAndRun(
      app, {argv + 1, argv + argc}, [&]() -> absl::StatusOr<int> {
        if (probe->empty()) return Serve(flags);
        if (app.parse_order().size() > 1)
          return absl::InvalidArgumentError("--probe takes no other flag");
        const absl::Status status = Probe(address);
        if (!status.ok()) Log(status.message());
        return status.ok() ? 0 : 1;
      });
}

}  // namespace
}  // namespace kvtide::server

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  return kvtide::replay::ExitStatus(kvtide::server::Main(argc, argv));
}
