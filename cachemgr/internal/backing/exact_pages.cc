#include "cachemgr/internal/backing/exact_pages.h"

#include <iterator>

#include "cachemgr/internal/pool_state.h"

namespace kvtide::internal {
namespace {

using kernels::Role;
using kernels::WindowView;

constexpr int64_t kMostLeavingBytes = 512 << 10;
// A node of the map and its record, with the allocator's headers.
constexpr int64_t kBytesPerEntry = 160;

}  // namespace

int64_t ExactPages::scratch_bytes() const {
  if (store_ == nullptr) return 0;
  return store_->scratch_bytes() + kRecallBytes + kMostLeavingBytes +
         std::ssize(room_) + std::ssize(entries_) * kBytesPerEntry;
}

bool ExactPages::HasRoom(int layer) const {
  return store_ != nullptr &&
         bytes_ + PageBytes(layer) <= layout_->backing_limit_bytes;
}

WindowView ExactPages::ViewAt(const WindowId& id, std::byte* memory) const {
  const LayerLayout& layer = layout_->layers[id.layer];
  const Storage& hot = layer.rungs[eviction::kHot];
  return layer.View(
      hot, {memory, nullptr, memory + hot.bytes[CodesPart(Role::kKeys)]},
      layout_->geometry.Start(id.index), layout_->geometry.window_tokens);
}

void ExactPages::Keep(const WindowId& id, const WindowView& hot) {
  const int size = PageBytes(id.layer);
  if ((std::ssize(leaving_) + 1) * size > kMostLeavingBytes) Commit();
  const std::span page = leaving_.emplace_back(id, size).second;
  const int64_t key_bytes = hot.keys.row_bytes * hot.tokens;
  backend_->Download(page.first(key_bytes), hot.keys.codes);
  backend_->Download(page.subspan(key_bytes), hot.values.codes);
  bytes_ += size;
}

void ExactPages::Commit() {
  if (leaving_.empty()) return;
  backend_->Synchronize();
  for (auto& [id, page] : leaving_)
    entries_[id] = {store_->Put(std::move(page))};
  leaving_.clear();
}

void ExactPages::Adopt(const WindowId& id, std::span<const std::byte> page,
                       int64_t recalls) {
  // The store may put it where an upload is still to read.
  if (entries_.empty()) backend_->Synchronize();
  entries_[id] = {store_->Put({page.begin(), page.end()}), recalls};
  bytes_ += PageBytes(id.layer);
}

std::optional<std::span<const std::byte>> ExactPages::Read(const WindowId& id) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return std::nullopt;
  const auto page = store_->Get(*entry->second.record, room_);
  if (!page.has_value()) Drop(id);
  return page;
}

std::optional<WindowView> ExactPages::Fetch(const WindowId& id,
                                            std::byte* memory) {
  const auto page = Read(id);
  if (!page.has_value()) return std::nullopt;
  counts_.read_bytes += std::ssize(*page);
  backend_->Upload(memory, *page);
  return ViewAt(id, memory);
}

std::optional<WindowView> ExactPages::Recall(const WindowId& id,
                                             std::byte* memory) {
  const std::optional<WindowView> view = Fetch(id, memory);
  if (view.has_value()) {
    ++counts_.recalls;
    ++entries_[id].recalls;
  }
  return view;
}

void ExactPages::Drop(const WindowId& id) {
  const auto node = entries_.extract(id);
  if (node.empty()) return;
  bytes_ -= PageBytes(id.layer);
  if (node.mapped().record->lost()) ++counts_.faults;
}

void ExactPages::DropLost() {
  if (store_ == nullptr) return;
  const int64_t losses = store_->losses();
  if (std::exchange(losses_seen_, losses) == losses) return;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [id, entry] = *next++;
    if (entry.record->lost()) Drop(WindowId(id));
  }
}

}  // namespace kvtide::internal
