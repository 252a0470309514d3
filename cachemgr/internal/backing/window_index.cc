#include "cachemgr/internal/backing/window_index.h"

#include <algorithm>
#include <array>
#include <utility>

#include "eviction/ladder.h"
#include "kernels/format.h"

namespace kvtide::internal {
namespace {

using kernels::Format;
using kernels::kPageTokens;
using kernels::Role;

// An entry in a list that may be half empty, and its sketch's count of owners.
constexpr int64_t kOverheadBytes = 96;

// A sketch is the keys' codes, the mean value as bf16, and the keys' scales. A
// latent's values enter the logits, so it has their codes in place of the mean,
// and their scales last.
struct SketchLayout {
  explicit SketchLayout(const kernels::AttentionSpec& spec) {
    const auto coded = [&](Role role) {
      return kernels::BytesOf(Format::kTide2, spec.Shape(role, 0, kPageTokens));
    };
    const kernels::PageBytes value_bytes =
        spec.latent
            ? coded(Role::kValues)
            : kernels::PageBytes{2 * kernels::PaddedDim(spec.value_dim)};
    values = coded(Role::kKeys).codes;
    key_scales = values + value_bytes.codes;
    value_scales = key_scales + coded(Role::kKeys).scales;
    bytes = value_scales + value_bytes.scales;
  }

  int values;
  int key_scales;
  int value_scales;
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
  const kernels::AttentionSpec& spec = layout_->layers[layer].spec;
  const SketchLayout parts(spec);
  std::byte* const sketch = entry.sketch.get();
  return {
      .keys = {.codes = sketch,
               .scales = sketch + parts.key_scales,
               .format = Format::kTide2},
      .values = {.codes = sketch + parts.values,
                 .scales = spec.latent ? sketch + parts.value_scales : nullptr,
                 .format = spec.latent ? Format::kTide2 : Format::kBF16},
      .position = layout_->geometry.Start(entry.index),
      .tokens = kPageTokens,
      .key_noise = entry.key_noise,
      .value_noise = entry.value_noise};
}

void WindowIndex::Sketch(int layer, const kernels::WindowView& exact,
                         Entry& entry) const {
  const kernels::AttentionSpec& spec = layout_->layers[layer].spec;
  entry.sketch = std::make_unique<std::byte[]>(SketchLayout(spec).bytes);
  const kernels::WindowView sketch = View(layer, entry);
  const int dim = spec.value_dim;
  float values[kernels::kTileFloats];
  backend_->Transcode(std::array<kernels::Transcoding, 2>{
      {{exact.keys, sketch.keys, spec.Shape(Role::kKeys, exact)},
       {exact.values, spec.latent ? sketch.values : FloatRows(values, dim),
        spec.Shape(Role::kValues, exact)}}});
  kernels::WindowMoments moments;
  backend_->Measure(spec, {&exact, 1}, {&moments, 1});
  const auto error = static_cast<float>(eviction::k2Bits.error);
  entry.key_noise = moments.key_variance * error;
  if (spec.latent) {
    entry.value_noise = moments.value_energy * error;
    return;
  }
  float mean[kernels::kMaxDim] = {};
  for (int t = 0; t < kPageTokens; ++t) {
    for (int c = 0; c < dim; ++c) mean[c] += values[t * dim + c] / kPageTokens;
  }
  const kernels::Transcoding rounding = {FloatRows(mean, dim), sketch.values,
                                         spec.Shape(Role::kValues, 0, 1)};
  backend_->Transcode({&rounding, 1});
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
