#include "sidecar/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "grpc/health/v1/health.pb.h"
#include "kvtide/v1/sidecar.grpc.pb.h"
#include "sidecar/step.h"
#include "sidecar/step_socket.h"

namespace kvtide::server {
namespace {

using grpc::ServerContext;
using StepStream = grpc::ServerReaderWriter<v1::StepResponse, v1::StepRequest>;

// A client's gRPC drops a longer message, and the code with it.
constexpr size_t kMostStatusBytes = 1000;
constexpr int kMostThreads = kMaxSessions * (kMaxStreamsInSession + 2);
// A peer that has vanished is asked after this long, and dropped after twice.
constexpr int kPingMilliseconds = 60'000;
constexpr int kLeastClientPingMilliseconds = 5'000;
constexpr std::chrono::seconds kProbeTimeout(2);

Call CallOf(ServerContext& context) {
  return {
      [&context] {
        return context.IsCancelled() || context.deadline() < WallClock::now()
                   ? absl::CancelledError("the client has given the call up")
                   : absl::OkStatus();
      },
      [&context] { context.TryCancel(); }};
}

class Service final : public v1::Sidecar::Service {
 public:
  Service(const Components& components, const Tenants& tenants)
      : components_(components), tenants_(tenants) {}

#define KVTIDE_UNARY(Name, In, Out)                                         \
  grpc::Status Name(ServerContext* context, const v1::In* in, v1::Out* out) \
      override {                                                            \
    return Serve(*context,                                                  \
                 [&](Caller& caller) { return caller.Name(*in, *out); });   \
  }                                                                         \
  static_assert(true)

  KVTIDE_UNARY(GetServerInfo, Nothing, ServerInfo);
  KVTIDE_UNARY(OpenSession, Nothing, Lease);
  KVTIDE_UNARY(KeepAlive, Session, Nothing);
  KVTIDE_UNARY(CloseSession, Session, Nothing);
  KVTIDE_UNARY(AttachMemory, Ticket, Nothing);
  KVTIDE_UNARY(Create, CreateRequest, SequenceInfo);
  KVTIDE_UNARY(Fork, Handle, SequenceInfo);
  KVTIDE_UNARY(Truncate, TruncateRequest, Nothing);
  KVTIDE_UNARY(Pin, PinRequest, Nothing);
  KVTIDE_UNARY(Unpin, PinRequest, Nothing);
  KVTIDE_UNARY(SetBudget, SetBudgetRequest, Nothing);
  KVTIDE_UNARY(Reset, Handle, Nothing);
  KVTIDE_UNARY(Release, Handle, Nothing);
  KVTIDE_UNARY(GetSequence, Handle, SequenceInfo);
  KVTIDE_UNARY(Read, HeadRequest, KeptRows);
  KVTIDE_UNARY(GetTiers, HeadRequest, TierSpans);
  KVTIDE_UNARY(ListSequences, Nothing, SequenceList);
  KVTIDE_UNARY(Park, ParkRequest, Nothing);
  KVTIDE_UNARY(Resume, ResumeRequest, ResumeResponse);
  KVTIDE_UNARY(ListSnapshots, Nothing, SnapshotList);
  KVTIDE_UNARY(DeleteSnapshot, SnapshotName, Nothing);
  KVTIDE_UNARY(Adjudicate, AdjudicateRequest, ContractResult);
#undef KVTIDE_UNARY

  grpc::Status Step(ServerContext* context, StepStream* stream) override {
    return Serve(*context, [&](Caller& caller) {
      return ServeSteps(caller, *context, *stream);
    });
  }

  grpc::Status StepOverSocket(ServerContext* context, const v1::Ticket* in,
                              v1::Nothing* /*out*/) override {
    return Serve(*context, [&](Caller& caller) -> absl::Status {
      KVTIDE_ASSIGN_OR_RETURN(Descriptor file,
                              components_.descriptors.Claim(in->ticket()));
      KVTIDE_RETURN_IF_ERROR(caller.Enter(in->session()).status());
      KVTIDE_ASSIGN_OR_RETURN(StepSocket socket,
                              StepSocket::Open(std::move(file), [&] {
                                return context->IsCancelled();
                              }));
      KVTIDE_RETURN_IF_ERROR(ServeSteps(caller, *context, socket));
      return socket.status();
    });
  }

  grpc::Status ExportSnapshot(
      ServerContext* context, const v1::SnapshotName* in,
      grpc::ServerWriter<v1::SnapshotPiece>* out) override {
    return Serve(*context, [&](Caller& caller) -> absl::Status {
      KVTIDE_ASSIGN_OR_RETURN(const auto slot, waiting_streams_.Take(1));
      return caller.ExportSnapshot(*in, [&](const v1::SnapshotPiece& piece) {
        return out->Write(piece);
      });
    });
  }

  grpc::Status ImportSnapshot(ServerContext* context,
                              grpc::ServerReader<v1::SnapshotPiece>* in,
                              v1::Nothing* /*out*/) override {
    return Serve(*context, [&](Caller& caller) -> absl::Status {
      KVTIDE_ASSIGN_OR_RETURN(const auto slot, waiting_streams_.Take(1));
      return caller.ImportSnapshot(
          [&](v1::SnapshotPiece& piece) { return in->Read(&piece); });
    });
  }

 private:
  template <typename Handler>
  grpc::Status Serve(ServerContext& context, Handler handler) {
    const auto header = context.client_metadata().find("authorization");
    const absl::StatusOr<Tenant> tenant = tenants_.Identify(
        header == context.client_metadata().end()
            ? absl::string_view()
            : absl::string_view(header->second.data(), header->second.size()));
    absl::Status status = tenant.status();
    if (status.ok()) {
      Caller caller(components_, *tenant, CallOf(context));
      status = handler(caller);
    }
    components_.metrics.CountRefusal(status);
    return {static_cast<grpc::StatusCode>(status.code()),
            std::string(status.message().substr(0, kMostStatusBytes))};
  }

  template <typename Steps>
  absl::Status ServeSteps(Caller& caller, ServerContext& context,
                          Steps& stream) {
    v1::StepRequest request;
    {
      KVTIDE_ASSIGN_OR_RETURN(const auto slot, waiting_streams_.Take(1));
      if (!stream.Read(&request)) return absl::OkStatus();
    }
    const v1::Session name = request.session();
    KVTIDE_ASSIGN_OR_RETURN(Registry::ActiveSession active, caller.Enter(name));
    // The stream itself must not keep the lease from running out.
    const std::shared_ptr<Session> session = active->shared_from_this();
    active.reset();
    KVTIDE_ASSIGN_OR_RETURN(const auto entry,
                            session->AddStream([&] { context.TryCancel(); }));
    const absl::Cleanup leave = [&] { session->RemoveStream(entry); };
    do {
      if (request.session().id() != name.id()) {
        return absl::InvalidArgumentError("a stream serves only one session");
      }
      const auto start = std::chrono::steady_clock::now();
      KVTIDE_ASSIGN_OR_RETURN(active, caller.Enter(request.session()));
      KVTIDE_ASSIGN_OR_RETURN(
          const v1::StepResponse response,
          RunStep(*active, request, components_.registry.retry_room(),
                  components_.metrics));
      active.reset();
      request = {};  // Clearing would keep a large request's memory.
      components_.metrics.step_seconds.Observe(
          std::chrono::duration<double>(std::chrono::steady_clock::now() -
                                        start)
              .count());
      if (!stream.Write(response)) break;
    } while (stream.Read(&request));
    return absl::OkStatus();
  }

  const Components& components_;
  const Tenants& tenants_;
  // No lease ends these, so they must not be able to take every thread.
  Quota waiting_streams_{kMaxSessions, "stream outside a session", "try later"};
};

class RunningServer final : public GrpcServer {
 public:
  RunningServer(const Components& components, const Tenants& tenants)
      : service_(components, tenants) {}

  ~RunningServer() override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::milliseconds(500));
  }

  absl::Status Listen(const Listeners& listeners) {
    // Debian's Abseil otherwise tracks the order of every lock that gRPC takes.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    // Never undone: after a large write, shutting gRPC down takes ten seconds.
    grpc_init();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::health::v1::HealthCheckRequest::descriptor();  // Links it in, for
                                                         // reflection.
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.RegisterService(&service_);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostThreads));
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Otherwise gRPC reads megabytes ahead for each import that waits its turn.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                               kPingMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(
        GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
        kLeastClientPingMilliseconds);
    addresses_ = listeners.addresses;
    std::vector<int> ports(addresses_.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      grpc::SslServerCredentialsOptions tls;
      tls.pem_key_cert_pairs.push_back({listeners.key, listeners.certificate});
      const bool plain =
          listeners.key.empty() || addresses_[i].starts_with("unix:");
      builder.AddListeningPort(addresses_[i],
                               plain ? grpc::InsecureServerCredentials()
                                     : grpc::SslServerCredentials(tls),
                               &ports[i]);
    }
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat(
          "cannot listen on ", absl::StrJoin(addresses_, " and "),
          ": an address is in use, or the certificate or key is bad"));
    }
    server_->GetHealthCheckService()->SetServingStatus(
        v1::Sidecar::service_full_name(), true);
    for (size_t i = 0; i < ports.size(); ++i) {
      std::string& address = addresses_[i];
      if (address.starts_with("unix:")) continue;
      address =
          absl::StrCat(address.substr(0, address.rfind(':')), ":", ports[i]);
    }
    return absl::OkStatus();
  }

  std::vector<std::string> addresses() const override { return addresses_; }

 private:
  Service service_;
  std::vector<std::string> addresses_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    const Listeners& listeners, const Components& components,
    const Tenants& tenants) {
  auto server = std::make_unique<RunningServer>(components, tenants);
  KVTIDE_RETURN_IF_ERROR(server->Listen(listeners));
  return server;
}

absl::Status Probe(const std::string& address) {
  // Never undone: gRPC may shut down on a thread that races with the exit.
  grpc_init();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub = v1::Sidecar::NewStub(grpc::CreateCustomChannel(
      address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(WallClock::now() + kProbeTimeout);
  v1::ServerInfo info;
  const grpc::Status status = stub->GetServerInfo(&context, {}, &info);
  if (status.ok() || status.error_code() == grpc::UNAUTHENTICATED)
    return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("no server answers at ", address,
                                             ": ", status.error_message()));
}

}  // namespace kvtide::server
