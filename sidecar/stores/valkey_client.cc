#include "sidecar/stores/valkey_client.h"

#include <hiredis/hiredis.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>

#include <array>
#include <cerrno>
#include <mutex>
#include <regex>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace kvtide::server::valkey {
namespace {

constexpr size_t kMostIdle = 8;

template <typename T, void (*Free)(T*)>
struct Freeing {
  void operator()(T* pointer) const { Free(pointer); }
};
template <typename T, void (*Free)(T*)>
using Owned = std::unique_ptr<T, Freeing<T, Free>>;

struct Address {
  bool tls = false;
  std::string user;
  std::string password;
  std::string host;
  int port = 6379;
  std::string database;
};

// A % that two hexadecimal digits do not follow stands for itself.
std::string PercentDecoded(std::string text) {
  for (size_t at = 0; at + 2 < text.size(); ++at) {
    if (text[at] == '%' && absl::ascii_isxdigit(text[at + 1]) &&
        absl::ascii_isxdigit(text[at + 2])) {
      text.replace(at, 3, absl::HexStringToBytes(text.substr(at + 1, 2)));
    }
  }
  return text;
}

absl::StatusOr<Address> ParseUrl(const std::string& url) {
  const std::regex form(R"((?:valkey|redis)(s?)://(?:([^:]*):(.*)@)?)"
                        R"((?:\[(.+)\]|([^:/@]+))(?::(\d{1,5}))?(?:/(\d*))?)");
  std::smatch parts;
  if (url.size() > 2048 || !std::regex_match(url, parts, form)) {
    // The text is not repeated, as it may hold a password.
    return absl::InvalidArgumentError(
        "--store must be a folder, or "
        "valkey://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or the same with "
        "valkeys:// for TLS");
  }
  Address address = {parts[1] == "s", PercentDecoded(parts[2]),
                     PercentDecoded(parts[3]), parts[parts[4].matched ? 4 : 5]};
  if (parts[6].matched) address.port = std::stoi(parts[6]);
  address.database = parts[7];
  return address;
}

std::string TlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? "" : reason;
}

// Null for a URL without TLS.
absl::StatusOr<Owned<SSL_CTX, SSL_CTX_free>> TlsFor(
    const Address& address, const StoreOptions& options) {
  const auto& [where, time_to_live, may_evict, roots, certificate, key] =
      options;
  if (!address.tls && roots.empty() && certificate.empty()) return nullptr;
  if (!address.tls) {
    return absl::InvalidArgumentError(
        "--store-ca-file and --store-cert need TLS, so --store must begin with "
        "valkeys://");
  }
  Owned<SSL_CTX, SSL_CTX_free> tls(SSL_CTX_new(TLS_client_method()));
  SSL_CTX_set_verify(tls.get(), SSL_VERIFY_PEER, nullptr);
  const auto unusable = [](const std::string& path) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot use ", path, " for TLS: ", TlsError()));
  };
  if (roots.empty()) {
    SSL_CTX_set_default_verify_paths(tls.get());
  } else if (SSL_CTX_load_verify_locations(tls.get(), roots.c_str(), nullptr) !=
             1) {
    return unusable(roots);
  }
  if (certificate.empty()) return tls;
  if (SSL_CTX_use_certificate_chain_file(tls.get(), certificate.c_str()) != 1)
    return unusable(certificate);
  if (SSL_CTX_use_PrivateKey_file(tls.get(), key.c_str(), SSL_FILETYPE_PEM) !=
      1)
    return unusable(key);
  return tls;
}

// Also gives the first error that it holds.
Reply Copy(const redisReply& raw,
           std::string& error) {  // NOLINT(misc-no-recursion)
  Reply reply = {raw.type == REDIS_REPLY_NIL, raw.integer};
  if (raw.str != nullptr) reply.text.assign(raw.str, raw.len);
  if (raw.type == REDIS_REPLY_ERROR && error.empty()) error = reply.text;
  for (size_t i = 0; i < raw.elements; ++i) {
    reply.items.push_back(Copy(*raw.element[i], error));
  }
  return reply;
}

class SocketConnection final : public Connection {
 public:
  explicit SocketConnection(const Address& address) : address_(address) {}

  absl::Status Open(SSL_CTX* tls) {
    constexpr timeval kTimeout = {.tv_sec = kStoreTimeout.count()};
    const char* host = address_.host.c_str();
    context_.reset(redisConnectWithTimeout(host, address_.port, kTimeout));
    if (context_ == nullptr) return Failure("out of memory");
    if (context_->err != 0 ||
        redisSetTimeout(context_.get(), kTimeout) != REDIS_OK ||
        redisEnableKeepAlive(context_.get()) != REDIS_OK) {
      return Failure(context_->errstr);
    }
    stream_.reset(BIO_new_socket(context_->fd, BIO_NOCLOSE));
    if (tls != nullptr) {
      stream_.reset(
          BIO_push(BIO_new_ssl(tls, /*client=*/1), stream_.release()));
      BIO_get_ssl(stream_.get(), &tls_);
      if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls_), host) != 1) {
        SSL_set1_host(tls_, host);
        SSL_set_tlsext_host_name(tls_, host);
      }
    }
    std::vector<Command> greeting;
    if (!address_.user.empty()) {
      greeting.push_back({"AUTH", address_.user, address_.password});
    } else if (!address_.password.empty()) {
      greeting.push_back({"AUTH", address_.password});
    }
    // A cluster refuses this, as the keys' slots differ.
    greeting.push_back({"EXISTS", "kvtide:a", "kvtide:b"});
    if (!address_.database.empty())
      greeting.push_back({"SELECT", address_.database});
    return Call(greeting).status();
  }

  absl::StatusOr<std::vector<Reply>> Call(
      const std::vector<Command>& commands) override {
    KVTIDE_RETURN_IF_ERROR(broken_);
    KVTIDE_RETURN_IF_ERROR(Send(commands));
    std::vector<Reply> replies;
    std::string error;
    while (replies.size() < commands.size()) {
      KVTIDE_ASSIGN_OR_RETURN(replies.emplace_back(), Receive(error));
    }
    if (error.empty()) return replies;
    if (absl::StartsWith(error, "OOM")) {
      return absl::ResourceExhaustedError(
          Failure("it is full; raise its maxmemory, or lower --store-size")
              .message());
    }
    if (std::regex_search(
            error, std::regex("^(CROSSSLOT|MOVED|CLUSTERDOWN)|cluster mode"))) {
      return Failure(
          "it is a cluster, which kvtide cannot use; give a standalone server");
    }
    return Failure(error);
  }

  absl::Status Failure(absl::string_view why) const override {
    return absl::UnavailableError(absl::StrCat(
        "Valkey at ", address_.host, ":", address_.port, " has failed: ", why));
  }

  // An idle connection has something to read only if Valkey has closed it.
  bool IsReusable() const {
    pollfd wanted = {.fd = context_->fd, .events = POLLIN};
    return broken_.ok() && !watching_ && poll(&wanted, 1, 0) == 0;
  }

 private:
  // Gives the bytes that `move` has read or written.
  template <typename Move>
  absl::StatusOr<int> Transfer(Move move) {
    int bytes = 0;
    do {
      ERR_clear_error();
      errno = 0;
      bytes = move();
    } while (bytes <= 0 && errno == EINTR);
    if (bytes > 0) return bytes;
    const int error = errno;
    std::string why = TlsError();
    if (tls_ != nullptr && SSL_get_verify_result(tls_) != X509_V_OK) {
      why = absl::StrCat(
          "its certificate is not trusted (",
          X509_verify_cert_error_string(SSL_get_verify_result(tls_)),
          "); see --store-ca-file");
    } else if (error == EAGAIN) {
      why =
          absl::StrCat("it has been silent for ", kStoreTimeout.count(), " s");
    } else if (why.empty()) {
      why = error == 0 ? "it has closed the connection"
                       : std::generic_category().message(error);
    }
    return broken_ = Failure(why);
  }

  absl::Status Send(const std::vector<Command>& commands) {
    std::string request;
    for (const Command& command : commands) {
      std::vector<const char*> starts;
      std::vector<size_t> sizes;
      for (const std::string& word : command) {
        starts.push_back(word.data());
        sizes.push_back(word.size());
      }
      char* text = nullptr;
      const auto size = redisFormatCommandArgv(
          &text, static_cast<int>(starts.size()), starts.data(), sizes.data());
      if (size < 0) return Failure("out of memory");
      request.append(text, size);
      redisFreeCommand(text);
      watching_ = command[0] == "WATCH" || (watching_ && command[0] != "EXEC");
    }
    for (absl::string_view rest = request; !rest.empty();) {
      KVTIDE_ASSIGN_OR_RETURN(const int sent, Transfer([&] {
                                return BIO_write(stream_.get(), rest.data(),
                                                 static_cast<int>(rest.size()));
                              }));
      rest.remove_prefix(sent);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Reply> Receive(std::string& error) {
    void* raw = nullptr;
    while (redisReaderGetReply(context_->reader, &raw) == REDIS_OK) {
      if (raw != nullptr) {
        const Owned<void, freeReplyObject> owner(raw);
        return Copy(*static_cast<redisReply*>(raw), error);
      }
      std::array<char, 64 << 10> piece;
      KVTIDE_ASSIGN_OR_RETURN(const int got, Transfer([&] {
                                return BIO_read(stream_.get(), piece.data(),
                                                piece.size());
                              }));
      redisReaderFeed(context_->reader, piece.data(), got);
    }
    return broken_ = Failure(context_->reader->errstr);
  }

  const Address& address_;
  Owned<redisContext, redisFree> context_;
  Owned<BIO, BIO_free_all> stream_;
  SSL* tls_ = nullptr;  // The stream's, if it has one.
  absl::Status broken_;
  bool watching_ = false;
};

class PoolingClient final : public Client {
 public:
  PoolingClient(Address address, Owned<SSL_CTX, SSL_CTX_free> tls)
      : address_(std::move(address)), tls_(std::move(tls)) {}

  absl::StatusOr<std::shared_ptr<Connection>> Connect() override {
    std::unique_ptr<SocketConnection> connection = TakeIdle();
    if (connection == nullptr) {
      connection = std::make_unique<SocketConnection>(address_);
      KVTIDE_RETURN_IF_ERROR(connection->Open(tls_.get()));
    }
    return std::shared_ptr<Connection>(
        connection.release(), [this](SocketConnection* used) {
          std::unique_ptr<SocketConnection> owner(used);
          const std::lock_guard lock(mutex_);
          if (idle_.size() < kMostIdle && used->IsReusable())
            idle_.push_back(std::move(owner));
        });
  }

 private:
  std::unique_ptr<SocketConnection> TakeIdle() {
    const std::lock_guard lock(mutex_);
    while (!idle_.empty()) {
      std::unique_ptr<SocketConnection> last = std::move(idle_.back());
      idle_.pop_back();
      if (last->IsReusable()) return last;
    }
    return nullptr;
  }

  const Address address_;
  const Owned<SSL_CTX, SSL_CTX_free> tls_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<SocketConnection>> idle_;
};

}  // namespace

absl::StatusOr<Reply> Connection::CallOne(const Command& command) {
  KVTIDE_ASSIGN_OR_RETURN(std::vector<Reply> replies, Call({command}));
  return std::move(replies.back());
}

absl::StatusOr<Reply> Connection::Transact(std::vector<Command> commands) {
  commands.insert(commands.begin(), {"MULTI"});
  commands.push_back({"EXEC"});
  KVTIDE_ASSIGN_OR_RETURN(std::vector<Reply> replies, Call(commands));
  Reply& reply = replies.back();
  if (!reply.nil && reply.items.size() + 2 != commands.size())
    return Failure("an odd reply");
  return std::move(reply);
}

absl::StatusOr<std::unique_ptr<Client>> Client::Create(
    const StoreOptions& options) {
  KVTIDE_ASSIGN_OR_RETURN(Address address, ParseUrl(options.where));
  KVTIDE_ASSIGN_OR_RETURN(auto tls, TlsFor(address, options));
  return std::make_unique<PoolingClient>(std::move(address), std::move(tls));
}

}  // namespace kvtide::server::valkey
