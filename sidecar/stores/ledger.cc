#include "sidecar/stores/ledger.h"

namespace kvtide::server {
namespace {

// Never kEverybody, whatever a stray file is called.
std::string TenantOf(const std::string& key) {
  return key.substr(0, key.find('-', 1));
}

}  // namespace

bool Ledger::Covers(const std::string& account, const std::string& key) {
  return account == kEverybody || account == TenantOf(key);
}

void Ledger::Count(Lines::const_iterator line, int sign) {
  const std::string& key = line->first;
  const Queue::value_type place = {line->second.expiry, key};
  const auto enter = [&](Queue& queue) {
    if (sign > 0) {
      queue.insert(place);
    } else {
      queue.erase(place);
    }
  };
  enter(by_expiry_);
  const Bytes bytes = OfKey(key);
  for (const std::string& name : {std::string(kEverybody), TenantOf(key)}) {
    Account& account = accounts_[name];
    account.bytes.kept += sign * bytes.kept;
    account.bytes.all += sign * bytes.all;
    if (line->second.keeping == Keeping::kExpendable) enter(account.expendable);
  }
}

void Ledger::Set(const Store::Entry& entry) {
  if (const auto old = lines_.find(entry.key); old != lines_.end()) {
    Count(old, -1);
    lines_.erase(old);
  }
  if (entry.expiry == WallClock::time_point() || entry.key.empty()) return;
  Count(
      lines_.emplace(entry.key, Line{entry.bytes, entry.expiry, entry.keeping})
          .first,
      1);
}

Store::Entry Ledger::Get(const std::string& key) const {
  const auto found = lines_.find(key);
  if (found == lines_.end()) return {key};
  return {key, found->second.bytes, found->second.expiry,
          found->second.keeping};
}

std::vector<std::string> Ledger::TakeExpired(WallClock::time_point now) {
  std::vector<std::string> keys;
  while (!by_expiry_.empty() && by_expiry_.begin()->first <= now) {
    Set({keys.emplace_back(by_expiry_.begin()->second)});
  }
  return keys;
}

Ledger::Bytes Ledger::OfAccount(const std::string& account) const {
  const auto found = accounts_.find(account);
  return found == accounts_.end() ? Bytes() : found->second.bytes;
}

Ledger::Bytes Ledger::OfKey(const std::string& key) const {
  const Store::Entry entry = Get(key);
  return {entry.keeping == Keeping::kExpendable ? 0 : entry.bytes, entry.bytes};
}

std::optional<Store::Entry> Ledger::OldestExpendable(
    const std::string& account, const std::string& except) const {
  const auto found = accounts_.find(account);
  if (found == accounts_.end()) return std::nullopt;
  for (const auto& [expiry, key] : found->second.expendable) {
    if (key != except) return Get(std::string(key));
  }
  return std::nullopt;
}

}  // namespace kvtide::server
