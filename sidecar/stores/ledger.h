#ifndef KVTIDE_SIDECAR_STORES_LEDGER_H_
#define KVTIDE_SIDECAR_STORES_LEDGER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "sidecar/stores/store.h"

namespace kvtide::server {

// The account of the whole store. A tenant's is its keys' part before the "-".
inline constexpr char kEverybody[] = "";

// What a store holds, kept so that no question about it needs a search.
class Ledger {
 public:
  struct Bytes {
    int64_t kept = 0;
    int64_t all = 0;  // With the expendable.
  };

  Ledger() = default;
  Ledger(Ledger&&) = default;
  Ledger& operator=(Ledger&&) = default;

  static bool Covers(const std::string& account, const std::string& key);

  // In place of what it knew of that key.
  void Set(const Store::Entry& entry);
  // For an unknown key, an entry that has gone.
  Store::Entry Get(const std::string& key) const;
  // Forgets those that have expired, and gives their keys.
  std::vector<std::string> TakeExpired(WallClock::time_point now);

  int64_t size() const { return std::ssize(lines_); }
  Bytes OfAccount(const std::string& account) const;
  Bytes OfKey(const std::string& key) const;
  std::optional<Store::Entry> OldestExpendable(const std::string& account,
                                               const std::string& except) const;

 private:
  struct Line {
    int64_t bytes = 0;
    WallClock::time_point expiry;
    Keeping keeping = Keeping::kUntilExpiry;
  };
  using Lines = std::map<std::string, Line>;
  // The texts are the keys of `lines_`.
  using Queue = std::set<std::pair<WallClock::time_point, absl::string_view>>;
  struct Account {
    Bytes bytes;
    Queue expendable;
  };

  // `sign` is 1 for a line that has come, and -1 for one about to go.
  void Count(Lines::const_iterator line, int sign);

  Lines lines_;
  Queue by_expiry_;
  std::map<std::string, Account> accounts_;
};

}  // namespace kvtide::server

#endif  // KVTIDE_SIDECAR_STORES_LEDGER_H_
