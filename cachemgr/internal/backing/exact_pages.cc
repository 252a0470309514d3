#include "cachemgr/internal/backing/exact_pages.h"

#include <algorithm>

namespace kvtide::internal {
namespace {

using kernels::Role;
using kernels::WindowView;

constexpr int64_t kMostLeavingBytes = 512 << 10;
// An entry in a list that may be half empty, and its record.
constexpr int64_t kBytesPerEntry = 144;

// Of recalled pages, to spare the disk: most are wanted again within few steps.
int64_t KeptBytes(int64_t budget_bytes) {
  return std::clamp<int64_t>(budget_bytes / 4, 1 << 20, 256 << 20);
}

}  // namespace

ExactPages::ExactPages(const Layout& layout, kernels::Backend& backend,
                       std::shared_ptr<BackingStore> store,
                       const Limits& limits)
    : layout_(&layout),
      backend_(&backend),
      store_(std::move(store)),
      index_(layout, backend) {
  RaiseLimits(limits);
  if (store_ == nullptr) return;
  for (const LayerLayout& layer : layout.layers)
    entries_.emplace_back(layer.kv_heads);
}

void ExactPages::RaiseLimits(const Limits& limits) {
  limit_bytes_ = limits.backing_bytes;
  if (store_ != nullptr) store_->KeepUpTo(KeptBytes(limits.budget_bytes));
}

bool ExactPages::indexes() const {
  return store_ != nullptr && index_.searchable() &&
         layout_->accounting == eviction::Accounting::kMakesRoom;
}

int64_t ExactPages::index_limit_bytes() const {
  int64_t most = index_.bytes();
  for (int l = 0; indexes() && l < std::ssize(layout_->layers); ++l) {
    most =
        std::max(most, kernels::CeilDiv<int64_t>(limit_bytes_, PageBytes(l)) *
                           index_.EntryBytes(l));
  }
  return most;
}

int64_t ExactPages::scratch_bytes() const {
  if (store_ == nullptr) return 0;
  return store_->scratch_bytes() + kMostLeavingBytes + std::ssize(room_) +
         pages_ * kBytesPerEntry;
}

bool ExactPages::HasRoom(int layer) const {
  return WithinLimit(layer) &&
         leaving_bytes_ + PageBytes(layer) <= store_->free_bytes();
}

bool ExactPages::WithinLimit(int layer) const {
  return store_ != nullptr && bytes_ + PageBytes(layer) <= limit_bytes_;
}

std::vector<ExactPages::Entry>::iterator ExactPages::Place(const WindowId& id) {
  return std::ranges::lower_bound(entries_[id.layer][id.head], id.index, {},
                                  &Entry::index);
}

const ExactPages::Entry* ExactPages::Find(const WindowId& id) const {
  if (store_ == nullptr) return nullptr;
  const std::vector<Entry>& head = entries_[id.layer][id.head];
  const auto entry =
      std::ranges::lower_bound(head, id.index, {}, &Entry::index);
  return entry != head.end() && entry->index == id.index ? &*entry : nullptr;
}

std::vector<WindowId> ExactPages::List() const {
  std::vector<WindowId> ids;
  for (int l = 0; l < std::ssize(entries_); ++l) {
    for (int h = 0; h < std::ssize(entries_[l]); ++h) {
      for (const Entry& entry : entries_[l][h])
        ids.push_back({l, h, entry.index});
    }
  }
  return ids;
}

WindowView ExactPages::ViewAt(int layer, TokenRun run,
                              std::byte* memory) const {
  const LayerLayout& shape = layout_->layers[layer];
  const Storage& hot = shape.hot();
  return {shape.PageAt(hot, Role::kKeys, memory),
          shape.PageAt(hot, Role::kValues, memory + hot.bytes.keys.codes),
          run.position, run.tokens};
}

void ExactPages::Keep(const WindowId& id, const WindowView& hot) {
  const int size = PageBytes(id.layer);
  if (leaving_bytes_ + size > kMostLeavingBytes) Commit();
  leaving_bytes_ += size;
  const std::span page = leaving_.emplace_back(id, size).second;
  backend_->Download(page.first(hot.keys.row_bytes * hot.tokens),
                     hot.keys.codes);
  backend_->Download(
      page.subspan(layout_->layers[id.layer].hot().bytes.keys.codes,
                   hot.values.row_bytes * hot.tokens),
      hot.values.codes);
  bytes_ += size;
  ++pages_;
}

void ExactPages::Commit() {
  if (leaving_.empty()) return;
  backend_->Synchronize();
  leaving_bytes_ = 0;
  for (auto& [id, page] : std::exchange(leaving_, {})) {
    entries_[id.layer][id.head].insert(
        Place(id), {id.index, store_->Put(std::move(page))});
  }
}

void ExactPages::Adopt(const WindowId& id, std::span<const std::byte> page,
                       int64_t recalls) {
  entries_[id.layer][id.head].insert(
      Place(id), {id.index, store_->Put({page.begin(), page.end()}), recalls});
  bytes_ += PageBytes(id.layer);
  ++pages_;
}

void ExactPages::Index(const WindowId& id) {
  const auto page = Read(id);
  if (!page.has_value()) return;
  const eviction::Geometry& geometry = layout_->geometry;
  index_.Add(
      id, ViewOf(id.layer, {geometry.Start(id.index), geometry.window_tokens},
                 *page));
}

std::optional<std::span<const std::byte>> ExactPages::Peek(
    const WindowId& id, std::span<std::byte> room) const {
  return store_->GetAndKeep(*Find(id)->record, room);
}

void ExactPages::ReadAhead(const WindowId& id) const {
  if (const Entry* entry = Find(id)) store_->ReadAhead(*entry->record);
}

void ExactPages::CountRecalls(const WindowId& id, int count) {
  counts_.recalls += count;
  counts_.read_bytes += int64_t{count} * PageBytes(id.layer);
  if (Has(id)) Place(id)->recalls += count;
}

std::optional<std::span<const std::byte>> ExactPages::Read(const WindowId& id) {
  const Entry* entry = Find(id);
  if (entry == nullptr) return std::nullopt;
  room_.resize(PageBytes(id.layer));
  const auto page = store_->Get(*entry->record, room_);
  if (!page.has_value()) Drop(id);
  return page;
}

bool ExactPages::Fetch(const WindowId& id, std::byte* memory) {
  const auto page = Read(id);
  if (!page.has_value()) return false;
  counts_.read_bytes += std::ssize(*page);
  backend_->Upload(memory, *page);
  fetching_ = true;
  return true;
}

void ExactPages::AwaitFetches() {
  if (std::exchange(fetching_, false)) backend_->Synchronize();
}

void ExactPages::Drop(const WindowId& id) {
  if (!Has(id)) return;
  AwaitFetches();
  const auto entry = Place(id);
  if (entry->record->lost()) ++counts_.faults;
  entries_[id.layer][id.head].erase(entry);
  index_.Erase(id);
  bytes_ -= PageBytes(id.layer);
  --pages_;
}

void ExactPages::DropIndexed(int layer, int head, WindowRange range) {
  std::vector<int32_t> dropped;
  for (const WindowIndex::Entry& entry : index_.entries(layer, head)) {
    if (entry.index >= range.end) break;
    if (entry.index >= range.first) dropped.push_back(entry.index);
  }
  std::ranges::reverse(dropped);
  for (const int32_t index : dropped) Drop({layer, head, index});
}

void ExactPages::DropLost() {
  if (store_ == nullptr) return;
  const int64_t losses = store_->losses();
  if (std::exchange(losses_seen_, losses) == losses) return;
  for (const WindowId& id : List()) {
    if (Find(id)->record->lost()) Drop(id);
  }
}

}  // namespace kvtide::internal
