#include "cachemgr/internal/backing/window_index.h"

#include <algorithm>
#include <array>
#include <utility>

#include "eviction/ladder.h"
#include "kernels/format.h"
#include "kernels/formats/tide_layout.h"

namespace kvtide::internal {
namespace {

using kernels::Format;
using kernels::kPageTokens;
using kernels::Role;

// An entry in a list that may be half empty, and its sketch's count of owners.
constexpr int64_t kOverheadBytes = 96;

// A sketch is the keys' codes, the mean value as bf16, and the keys' scales.
struct SketchLayout {
  explicit SketchLayout(const kernels::AttentionSpec& spec)
      : mean(kPageTokens * kernels::PaddedDim(spec.key_dim) / 4),
        scales(mean + 2 * kernels::PaddedDim(spec.value_dim)),
        bytes(scales + kernels::kTideMeanOffset +
              kernels::PaddedDim(spec.key_dim)) {}

  int mean;
  int scales;
  int bytes;
};

kernels::Page FloatRows(float* rows, int dim) {
  return {.codes = reinterpret_cast<std::byte*>(rows),
          .row_bytes = dim * int64_t{sizeof(float)}};
}

}  // namespace

int WindowIndex::Entry::Demand(int64_t tokens) const {
  return static_cast<int>(
      std::clamp<int64_t>(wanted_until - tokens, 0, eviction::kMostDemand));
}

void WindowIndex::Entry::Want(int64_t position, int queries) {
  wanted_until = position + queries +
                 std::min(Demand(position) + queries, eviction::kMostDemand);
}

WindowIndex::WindowIndex(const Layout& layout, kernels::Backend& backend)
    : layout_(&layout), backend_(&backend) {}

int64_t WindowIndex::EntryBytes(int layer) const {
  return kOverheadBytes +
         (searchable() ? SketchLayout(layout_->layers[layer].spec).bytes : 0);
}

std::span<const WindowIndex::Entry> WindowIndex::entries(int layer,
                                                         int head) const {
  if (entries_.empty()) return {};
  return entries_[layer][head];
}

const WindowIndex::Entry* WindowIndex::Find(const WindowId& id) const {
  const std::span<const Entry> head = entries(id.layer, id.head);
  const auto entry =
      std::ranges::lower_bound(head, id.index, {}, &Entry::index);
  return entry != head.end() && entry->index == id.index ? &*entry : nullptr;
}

WindowIndex::Entry* WindowIndex::Find(const WindowId& id) {
  return const_cast<Entry*>(std::as_const(*this).Find(id));
}

std::vector<WindowId> WindowIndex::List(WindowRange range) const {
  std::vector<WindowId> ids;
  for (int l = 0; l < std::ssize(entries_); ++l) {
    for (int h = 0; h < std::ssize(entries_[l]); ++h) {
      const std::vector<Entry>& head = entries_[l][h];
      for (auto entry =
               std::ranges::lower_bound(head, range.first, {}, &Entry::index);
           entry != head.end() && entry->index < range.end; ++entry) {
        ids.push_back({l, h, entry->index});
      }
    }
  }
  return ids;
}

kernels::WindowView WindowIndex::View(int layer, const Entry& entry) const {
  const SketchLayout parts(layout_->layers[layer].spec);
  std::byte* const sketch = entry.sketch.get();
  return {.keys = {.codes = sketch,
                   .scales = sketch + parts.scales,
                   .format = Format::kTide2},
          .values = {.codes = sketch + parts.mean, .format = Format::kBF16},
          .position = layout_->geometry.Start(entry.index),
          .tokens = kPageTokens,
          .key_noise = entry.key_noise};
}

void WindowIndex::Sketch(int layer, const kernels::WindowView& exact,
                         Entry& entry) const {
  const kernels::AttentionSpec& spec = layout_->layers[layer].spec;
  entry.sketch = std::make_shared<std::byte[]>(SketchLayout(spec).bytes);
  const kernels::WindowView sketch = View(layer, entry);
  const int dim = spec.value_dim;
  float values[kernels::kTileFloats];
  backend_->Transcode(std::array<kernels::Transcoding, 2>{
      {{exact.keys, sketch.keys, spec.Shape(Role::kKeys, exact)},
       {exact.values, FloatRows(values, dim),
        spec.Shape(Role::kValues, exact)}}});
  float mean[kernels::kMaxDim] = {};
  for (int t = 0; t < kPageTokens; ++t) {
    for (int c = 0; c < dim; ++c) mean[c] += values[t * dim + c] / kPageTokens;
  }
  const kernels::Transcoding rounding = {FloatRows(mean, dim), sketch.values,
                                         spec.Shape(Role::kValues, 0, 1)};
  backend_->Transcode({&rounding, 1});
  kernels::WindowMoments moments;
  backend_->Measure(spec, {&exact, 1}, {&moments, 1});
  entry.key_noise =
      moments.key_variance * static_cast<float>(eviction::k2Bits.error);
}

WindowIndex::Entry& WindowIndex::Add(const WindowId& id,
                                     const kernels::WindowView& exact) {
  for (size_t l = entries_.size(); l < layout_->layers.size(); ++l) {
    entries_.emplace_back(layout_->layers[l].kv_heads);
  }
  std::vector<Entry>& head = entries_[id.layer][id.head];
  Entry& entry =
      *head.insert(std::ranges::lower_bound(head, id.index, {}, &Entry::index),
                   {.index = id.index});
  if (searchable()) Sketch(id.layer, exact, entry);
  bytes_ += EntryBytes(id.layer);
  return entry;
}

void WindowIndex::Erase(const WindowId& id) {
  const Entry* entry = Find(id);
  if (entry == nullptr) return;
  std::vector<Entry>& head = entries_[id.layer][id.head];
  head.erase(head.begin() + (entry - head.data()));
  bytes_ -= EntryBytes(id.layer);
}

}  // namespace kvtide::internal
