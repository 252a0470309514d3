// A string in Valkey or Redis for each snapshot. Each call has a connection of
// its own, so none waits for another, and none outlives a restart of Valkey.

#include <hiredis/hiredis.h>

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <regex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "sidecar/store.h"

namespace kvtide::server {
namespace {

constexpr absl::string_view kPrefix = "kvtide:snapshot:";
constexpr timeval kTimeout = {.tv_sec = 5};

struct Address {
  std::string user;
  std::string password;
  std::string host;
  int port = 6379;
  std::string database;
};

using Reply = std::unique_ptr<redisReply, decltype(&freeReplyObject)>;

class Connection {
 public:
  static absl::StatusOr<Connection> Open(const Address& address) {
    Connection connection(address);
    if (connection.context_ == nullptr || connection.context_->err != 0) {
      return connection.Failure();
    }
    redisSetTimeout(connection.context_.get(), kTimeout);
    if (!address.password.empty()) {
      KVTIDE_RETURN_IF_ERROR(
          (address.user.empty()
               ? connection.Call({"AUTH", address.password})
               : connection.Call({"AUTH", address.user, address.password}))
              .status());
    }
    if (!address.database.empty()) {
      KVTIDE_RETURN_IF_ERROR(
          connection.Call({"SELECT", address.database}).status());
    }
    return connection;
  }

  void Send(std::initializer_list<absl::string_view> words) {
    std::vector<const char*> starts;
    std::vector<size_t> sizes;
    for (const absl::string_view word : words) {
      starts.push_back(word.data());
      sizes.push_back(word.size());
    }
    redisAppendCommandArgv(context_.get(), static_cast<int>(starts.size()),
                           starts.data(), sizes.data());
  }

  absl::StatusOr<Reply> Receive() {
    void* raw = nullptr;
    if (redisGetReply(context_.get(), &raw) != REDIS_OK) return Failure();
    Reply reply(static_cast<redisReply*>(raw), freeReplyObject);
    if (reply->type == REDIS_REPLY_ERROR) return Failure(reply->str);
    return reply;
  }

  absl::StatusOr<Reply> Call(std::initializer_list<absl::string_view> words) {
    Send(words);
    return Receive();
  }

  absl::Status Failure(const char* why = nullptr) const {
    if (why == nullptr) why = context_ ? context_->errstr : "out of memory";
    return absl::UnavailableError(
        absl::StrCat("Valkey at ", where_, " has failed: ", why));
  }

 private:
  explicit Connection(const Address& address)
      : context_(redisConnectWithTimeout(address.host.c_str(), address.port,
                                         kTimeout),
                 redisFree),
        where_(absl::StrCat(address.host, ":", address.port)) {}

  std::unique_ptr<redisContext, decltype(&redisFree)> context_;
  std::string where_;
};

class ValkeyStore final : public Store {
 public:
  ValkeyStore(Address address, milliseconds time_to_live)
      : address_(std::move(address)), time_to_live_(time_to_live) {}

  std::string kind() const override { return "valkey"; }

  absl::Status Put(const std::string& key, absl::string_view bytes) override {
    return Call({"SET", absl::StrCat(kPrefix, key), bytes, "PX",
                 absl::StrCat(time_to_live_.count())})
        .status();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    KVTIDE_ASSIGN_OR_RETURN(const Reply reply,
                            Call({"GET", absl::StrCat(kPrefix, key)}));
    if (reply->type != REDIS_REPLY_STRING) return absl::NotFoundError("");
    return std::string(reply->str, reply->len);
  }

  absl::Status Delete(const std::string& key) override {
    KVTIDE_ASSIGN_OR_RETURN(const Reply reply,
                            Call({"DEL", absl::StrCat(kPrefix, key)}));
    return reply->integer > 0 ? absl::OkStatus() : absl::NotFoundError("");
  }

  absl::StatusOr<std::vector<Entry>> List() override {
    KVTIDE_ASSIGN_OR_RETURN(Connection connection, Connection::Open(address_));
    KVTIDE_ASSIGN_OR_RETURN(const std::set<std::string> keys, Scan(connection));
    for (const std::string& key : keys) {
      connection.Send({"STRLEN", key});
      connection.Send({"PTTL", key});
    }
    std::vector<Entry> entries;
    for (const std::string& key : keys) {
      KVTIDE_ASSIGN_OR_RETURN(const Reply bytes, connection.Receive());
      KVTIDE_ASSIGN_OR_RETURN(const Reply left, connection.Receive());
      if (bytes->integer == 0) continue;  // It has gone since the scan.
      entries.push_back({key.substr(kPrefix.size()), bytes->integer,
                         milliseconds(left->integer)});
    }
    return entries;
  }

  absl::StatusOr<Reply> Call(std::initializer_list<absl::string_view> words) {
    KVTIDE_ASSIGN_OR_RETURN(Connection connection, Connection::Open(address_));
    return connection.Call(words);
  }

 private:
  static absl::StatusOr<std::set<std::string>> Scan(Connection& connection) {
    std::set<std::string> keys;
    std::string cursor = "0";
    do {
      KVTIDE_ASSIGN_OR_RETURN(
          const Reply reply,
          connection.Call({"SCAN", cursor, "MATCH", absl::StrCat(kPrefix, "*"),
                           "COUNT", "1000"}));
      if (reply->elements != 2) return connection.Failure("an odd reply");
      cursor.assign(reply->element[0]->str, reply->element[0]->len);
      const redisReply& found = *reply->element[1];
      for (size_t i = 0; i < found.elements; ++i) {
        keys.emplace(found.element[i]->str, found.element[i]->len);
      }
    } while (cursor != "0");
    return keys;
  }

  const Address address_;
  const milliseconds time_to_live_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenValkeyStore(
    const std::string& url, milliseconds time_to_live) {
  const std::regex form(R"((?:valkey|redis)://(?:([^:]*):(.*)@)?)"
                        R"((?:\[(.+)\]|([^:/@]+))(?::(\d{1,5}))?(?:/(\d*))?)");
  std::smatch parts;
  if (url.size() > 2048 || !std::regex_match(url, parts, form)) {
    // The text is not repeated, as it may hold a password.
    return absl::InvalidArgumentError(
        "--store must be a folder, or "
        "valkey://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]");
  }
  Address address = {parts[1], parts[2], parts[parts[3].matched ? 3 : 4]};
  if (parts[5].matched) address.port = std::stoi(parts[5]);
  address.database = parts[6];
  auto store = std::make_unique<ValkeyStore>(address, time_to_live);
  KVTIDE_RETURN_IF_ERROR(store->Call({"PING"}).status());
  return store;
}

}  // namespace kvtide::server
