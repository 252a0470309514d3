#include "sidecar/serve.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <sys/stat.h>

#include <chrono>
#include <csignal>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/system.h"
#include "cachemgr/size.h"
#include "replay/io/files.h"
#include "replay/io/text.h"
#include "sidecar/addresses.h"
#include "sidecar/grpc_server.h"
#include "sidecar/log.h"

namespace kvtide::server {
namespace {

constexpr milliseconds kReapInterval(50);
constexpr milliseconds kStoreInterval(1000);

absl::StatusOr<milliseconds> ParseTime(absl::string_view flag,
                                       const std::string& text) {
  absl::Duration time;
  if (absl::ParseDuration(text, &time) && time >= absl::Milliseconds(100) &&
      time <= absl::Hours(24 * 3650)) {
    return absl::ToChronoMilliseconds(time);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      flag, " is \"", text,
      "\", but must be a time like 30s or 24h, from 100ms to ten years"));
}

// Empty for no path.
absl::StatusOr<std::string> ReadSecret(const std::string& path) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> text = replay::ReadFile(path, 1 << 20);
  if (text.ok()) text = replay::DecodeText(*text);
  if (text.ok() && text->empty())
    text = absl::InvalidArgumentError("it is empty");
  KVTIDE_RETURN_IF_ERROR(replay::About(path, text.status()));
  return text;
}

absl::StatusOr<Tenants> ReadTenants(const Flags& flags) {
  const absl::StatusOr<Allowance> usual =
      Allowance::Parse(flags.tenant_quota, {});
  KVTIDE_RETURN_IF_ERROR(replay::About("--tenant-quota", usual.status()));
  Tenants tenants(*usual);
  if (flags.token_file.empty()) return tenants;
  KVTIDE_ASSIGN_OR_RETURN(const std::string text, ReadSecret(flags.token_file));
  KVTIDE_RETURN_IF_ERROR(
      replay::About(flags.token_file, tenants.AddTokens(text)));
  return tenants;
}

absl::StatusOr<Listeners> CheckListeners(const Flags& flags) {
  Listeners listeners = {flags.listen};
  if (flags.listen.empty()) {
    KVTIDE_ASSIGN_OR_RETURN(listeners.addresses.emplace_back(),
                            DefaultAddress());
  }
  for (const std::string& address : listeners.addresses) {
    if (address.starts_with("unix:")) continue;
    KVTIDE_ASSIGN_OR_RETURN(const bool loopback, IsLoopback(address));
    if (loopback || (!flags.tls_key.empty() && !flags.token_file.empty()))
      continue;
    return absl::InvalidArgumentError(
        absl::StrCat(address,
                     " is beyond loopback, which needs --tls-cert, --tls-key "
                     "and --token-file"));
  }
  if (!flags.metrics.empty() && !flags.public_metrics &&
      !IsLoopback(flags.metrics).value_or(false)) {
    return absl::InvalidArgumentError(
        "--metrics has no TLS or tokens, so it must be like 127.0.0.1:9464, "
        "unless you give --public-metrics");
  }
  KVTIDE_ASSIGN_OR_RETURN(listeners.certificate, ReadSecret(flags.tls_cert));
  KVTIDE_ASSIGN_OR_RETURN(listeners.key, ReadSecret(flags.tls_key));
  return listeners;
}

// Null for none.
absl::StatusOr<std::unique_ptr<Store>> OpenStore(StoreOptions options,
                                                 milliseconds time_to_live) {
  options.time_to_live = time_to_live;
  if (absl::StrContains(options.where, "://")) return OpenValkeyStore(options);
  if (options.may_evict || !options.ca_file.empty() ||
      !options.certificate_file.empty()) {
    return absl::InvalidArgumentError(
        "--store-may-evict, --store-ca-file and --store-cert are for Valkey, "
        "which --store does not name");
  }
  return options.where.empty() ? nullptr : OpenDirectoryStore(options);
}

// Empty for none.
std::string BackingDirectory(const Flags& flags) {
  std::error_code ignored;
  return std::filesystem::absolute(flags.backing, ignored);
}

absl::StatusOr<v1::ServerInfo> InfoFrom(const Flags& flags) {
  KVTIDE_ASSIGN_OR_RETURN(const Pool pool, Pool::Create(flags.pool));
  KVTIDE_ASSIGN_OR_RETURN(const auto memory,
                          ParseBytes("--memory", flags.memory));
  KVTIDE_ASSIGN_OR_RETURN(const auto cap,
                          ParseBytes("--store-size", flags.store_size));
  KVTIDE_ASSIGN_OR_RETURN(const auto lease, ParseTime("--lease", flags.lease));
  KVTIDE_ASSIGN_OR_RETURN(const auto ttl, ParseTime("--ttl", flags.ttl));
  KVTIDE_ASSIGN_OR_RETURN(const auto disk,
                          ParseBytes("--backing-size", flags.backing_size));
  // A directory that cannot be used is refused now, and not to a client.
  KVTIDE_RETURN_IF_ERROR(Cache::Create({.layers = {{1, 1, 1}},
                                        .budget = "1MiB",
                                        .backing = BackingDirectory(flags)},
                                       pool)
                             .status());
  v1::ServerInfo info;
  info.set_backing_bytes(flags.backing.empty() ? 0 : disk);
  info.set_version(KVTIDE_VERSION);
  info.set_kernels(pool.kernels());
  info.set_memory_bytes(memory);
  info.set_store_bytes(cap);
  info.set_lease_ms(lease.count());
  info.set_snapshot_ttl_ms(ttl.count());
  return info;
}

// Brings the gauges up to date at each scrape.
class MetricsCollector final : public prometheus::Collectable {
 public:
  explicit MetricsCollector(const Components& components)
      : components_(components) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    components_.registry.UpdateGauges();
    return components_.metrics.registry.Collect();
  }

 private:
  const Components& components_;
};

// Null for no address.
absl::StatusOr<std::unique_ptr<prometheus::Exposer>> Expose(
    const std::string& address,
    const std::shared_ptr<MetricsCollector>& collector) {
  if (address.empty()) return nullptr;
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address, 1);
    exposer->RegisterCollectable(collector);
    Log("metrics on port ", exposer->GetListeningPorts().front());
    return exposer;
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address, "; is it in use?"));
  }
}

// Does `work` again and again, until the thread is destroyed.
std::jthread Every(milliseconds pause, std::function<void()> work) {
  return std::jthread(
      [pause, work = std::move(work)](const std::stop_token& stop) {
        absl::Notification stopped;
        const std::stop_callback tell(stop, [&] { stopped.Notify(); });
        while (!stopped.WaitForNotificationWithTimeout(absl::FromChrono(pause)))
          work();
      });
}

// The store has a thread to itself, as it may keep that waiting.
void MaintainUntil(const sigset_t& signals, const Components& components,
                   std::unique_ptr<GrpcServer> server) {
  const std::jthread reaper = Every(kReapInterval, [&] {
    components.descriptors.Poll();
    components.registry.Reap();
    components.streams.CancelStalled(components.registry.options().lease);
  });
  const std::jthread keeper =
      Every(kStoreInterval, [&, was_up = true]() mutable {
        const absl::Status status = components.snapshots.Maintain();
        if (std::exchange(was_up, status.ok()) == status.ok()) return;
        Log(status.ok() ? "the store answers again" : status.message());
      });
  int signal = 0;
  sigwait(&signals, &signal);
  Log("stopping");
  server.reset();
}

}  // namespace

absl::StatusOr<int> Serve(const Flags& flags) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  umask(S_IRWXG | S_IRWXO);
  system::UseFewHeaps();

  KVTIDE_ASSIGN_OR_RETURN(v1::ServerInfo info, InfoFrom(flags));
  KVTIDE_ASSIGN_OR_RETURN(const Listeners listeners, CheckListeners(flags));
  KVTIDE_ASSIGN_OR_RETURN(const Tenants tenants, ReadTenants(flags));
  std::vector<Descriptor> claims;
  DescriptorReceiver descriptors;
  for (const std::string& address : listeners.addresses) {
    if (!address.starts_with("unix:")) continue;
    const std::string path =
        address.substr(address.starts_with("unix://") ? 7 : 5);
    KVTIDE_ASSIGN_OR_RETURN(claims.emplace_back(), ClaimSocket(path));
    KVTIDE_RETURN_IF_ERROR(descriptors.Listen(path + ".fd"));
  }
  KVTIDE_ASSIGN_OR_RETURN(
      auto store, OpenStore(flags.store, milliseconds(info.snapshot_ttl_ms())));
  Metrics metrics;
  SnapshotStore snapshots(std::move(store), info.store_bytes(), metrics);
  KVTIDE_RETURN_IF_ERROR(snapshots.Maintain());
  Registry registry({info.memory_bytes(), milliseconds(info.lease_ms()),
                     flags.pool, BackingDirectory(flags), info.backing_bytes()},
                    snapshots, metrics);
  info.set_epoch(registry.epoch());
  info.set_store(snapshots.kind());
  Turns parks(kMaxParksAndResumes);
  Turns streams(kMaxImportsAndExports);
  const Components components = {registry, snapshots, descriptors, metrics,
                                 parks,    streams,   info};

  const auto collector = std::make_shared<MetricsCollector>(components);
  KVTIDE_ASSIGN_OR_RETURN(const auto exposer, Expose(flags.metrics, collector));
  KVTIDE_ASSIGN_OR_RETURN(auto server,
                          GrpcServer::Start(listeners, components, tenants));
  for (const std::string& address : server->addresses())
    Log("listening on ", address);
  Log("ready: kvtide ", info.version(), ", ", FormatBytes(info.memory_bytes()),
      ", ", info.kernels(), " kernels, store: ", info.store());
  MaintainUntil(signals, components, std::move(server));
  return registry.Stop() ? 0 : 1;
}

}  // namespace kvtide::server
