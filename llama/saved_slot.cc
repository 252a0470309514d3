#include "llama/saved_slot.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "llama/ggml.h"
#include "llama/messages.h"

namespace kvtide::llama {
namespace {

// As f16 it begins with a NaN, which no row does.
constexpr std::array<char, 8> kMagic = {'\xff', '\x7f', 'k', 'v',
                                        't',    'i',    'd', 'e'};
constexpr int64_t kVersion = 1;
constexpr std::byte kNaNByte{0xff};
constexpr int64_t kRestoredAtOnce = 512;

// A snapshot follows it.
struct Frame {
  std::array<char, 8> magic = kMagic;
  int64_t version = kVersion;
  int64_t budget_bytes = 0;
  int64_t backing_limit_bytes = 0;
  uint64_t snapshot_bytes = 0;
};

Frame FrameAt(const std::byte* bytes) {
  Frame frame;
  std::memcpy(&frame, bytes, sizeof(frame));
  return frame;
}

}  // namespace

SlotWriter::SlotWriter(const Model& model,
                       absl::StatusOr<Owned<kvtide_cache>> cache,
                       int64_t tokens, size_t first_bytes, size_t bytes)
    : model_(model), cache_(std::move(cache)), tokens_(tokens) {
  if (const absl::Status status = Prepare(first_bytes, bytes); !status.ok()) {
    Say("the saved slot will not restore: ", status.message());
    cache_ = status;
  }
}

absl::Status SlotWriter::Prepare(size_t first_bytes, size_t bytes) {
  KVTIDE_RETURN_IF_ERROR(cache_.status());
  kvtide_cache* cache = cache_->get();
  const kvtide_stats stats = StatsOf(cache);
  const size_t least = stats.hot_bytes + stats.warm_bytes + stats.backing_bytes;
  if (first_bytes >= sizeof(Frame) && least < bytes) {
    kvtide_snapshot* saved = nullptr;
    KVTIDE_RETURN_IF_ERROR(Called(kvtide_cache_save(cache, &saved)));
    const Owned<kvtide_snapshot> snapshot(saved);
    const Frame frame = {.budget_bytes = stats.budget_bytes,
                         .backing_limit_bytes = stats.backing_limit_bytes,
                         .snapshot_bytes = kvtide_snapshot_size(saved)};
    if (sizeof(frame) + frame.snapshot_bytes <= bytes) {
      framed_.assign(reinterpret_cast<const char*>(&frame), sizeof(frame));
      framed_.append(static_cast<const char*>(kvtide_snapshot_data(saved)),
                     frame.snapshot_bytes);
      return absl::OkStatus();
    }
  }
  if (stats.cold_windows > 0) {
    return absl::DataLossError(
        "it has deleted windows, and yet is too large for a snapshot");
  }
  if (stats.backing_bytes == 0) return absl::OkStatus();
  // That brings the exact pages back from the store.
  KVTIDE_RETURN_IF_ERROR(Called(kvtide_cache_set_budget(cache, "1TiB")));
  return Called(kvtide_cache_pin(cache, 0, tokens_));
}

void SlotWriter::Write(const Piece& piece, std::span<std::byte> to) {
  if (!cache_.ok()) {
    std::ranges::fill(to, kNaNByte);
  } else if (!framed_.empty() || piece.layer < 0) {
    const size_t from = std::min(piece.offset, framed_.size());
    const size_t size = std::min(to.size(), framed_.size() - from);
    std::memcpy(to.data(), framed_.data() + from, size);
    std::ranges::fill(to.subspan(size), std::byte{0});
  } else if (const absl::Status status = WriteRows(piece, to); !status.ok()) {
    Say("the saved slot will not restore: ", status.message());
    cache_ = status;
    std::ranges::fill(to, kNaNByte);
  }
}

absl::Status SlotWriter::WriteRows(const Piece& piece,
                                   std::span<std::byte> to) const {
  const kvtide_layer& layer = model_.layers[piece.layer];
  std::vector<int64_t> positions(tokens_);
  std::vector<float> keys(tokens_ * layer.head_dim);
  std::vector<float> values(tokens_ * layer.value_dim);
  for (int head = 0; head < layer.kv_heads; ++head) {
    int64_t count = tokens_;
    KVTIDE_RETURN_IF_ERROR(Called(
        kvtide_cache_read(cache_->get(), piece.layer, head, &count,
                          positions.data(), keys.data(), values.data())));
    if (count < tokens_) return absl::DataLossError("it has deleted tokens");
    for (const Role role : {Role::kKeys, Role::kValues}) {
      const auto [tensor, heads, width, first, dim] = PlaceOf(layer, role);
      const std::vector<float>& rows = role == Role::kKeys ? keys : values;
      std::vector<uint16_t> row(dim);  // `to` need not be aligned.
      for (int64_t t = 0; tensor == piece.role && t < tokens_; ++t) {
        ggml::ggml_fp32_to_fp16_row(&rows[t * dim], row.data(), dim);
        std::memcpy(&to[((t * heads + head) * width + first) * 2], row.data(),
                    dim * 2);
      }
    }
  }
  return absl::OkStatus();
}

void SlotReader::Read(const Piece& piece, std::span<const std::byte> from) {
  if (piece.offset == 0 && from.size() >= sizeof(Frame)) {
    const Frame frame = FrameAt(from.data());
    framed_ = frame.magic == kMagic;
    if (framed_) {
      wanted_bytes_ =
          sizeof(frame) + std::min<size_t>(frame.snapshot_bytes, SIZE_MAX / 2);
    }
  }
  if (piece.layer >= 0) {
    offsets_[static_cast<int>(piece.role)].push_back(piece.offset);
  }
  from = from.first(std::min(from.size(), wanted_bytes_ - bytes_.size()));
  bytes_.insert(bytes_.end(), from.begin(), from.end());
}

absl::StatusOr<Owned<kvtide_cache>> SlotReader::Finish(
    const Slots& slots) const {
  auto cache = framed_ ? FromSnapshot(slots) : FromRows(slots);
  if (cache.ok()) return cache;
  return absl::DataLossError(
      absl::StrCat("a saved slot did not restore: ", cache.status().message()));
}

absl::StatusOr<Owned<kvtide_cache>> SlotReader::FromSnapshot(
    const Slots& slots) const {
  const Frame frame = FrameAt(bytes_.data());
  if (frame.version != kVersion) {
    return absl::UnimplementedError(absl::StrCat(
        "it is of version ", frame.version, "; use a newer kvtide"));
  }
  // Its other options must be ours, but its budget becomes ours afterwards.
  const kvtide_stats limits = {
      .budget_bytes = frame.budget_bytes,
      .backing_limit_bytes = frame.backing_limit_bytes};
  KVTIDE_ASSIGN_OR_RETURN(auto cache, slots.NewCache(&limits));
  KVTIDE_RETURN_IF_ERROR(
      Called(kvtide_cache_restore(cache.get(), bytes_.data() + sizeof(frame),
                                  bytes_.size() - sizeof(frame))));
  if (frame.budget_bytes != slots.budget_bytes()) {
    const std::string budget = std::to_string(slots.budget_bytes());
    KVTIDE_RETURN_IF_ERROR(
        Called(kvtide_cache_set_budget(cache.get(), budget.c_str())));
  }
  return cache;
}

// The queries are gone, so zeros stand in, and favour no window.
absl::StatusOr<Owned<kvtide_cache>> SlotReader::FromRows(
    const Slots& slots) const {
  KVTIDE_ASSIGN_OR_RETURN(auto cache, slots.NewCache());
  const std::vector<kvtide_layer>& layers = slots.model().layers;
  std::vector<float> zeros;
  std::vector<float> output;
  for (int64_t first = 0; first < tokens_; first += kRestoredAtOnce) {
    for (size_t l = 0; l < layers.size(); ++l) {
      const kvtide_layer& layer = layers[l];
      const auto rows = [&](Role role) {
        const RowPlace place = PlaceOf(layer, role);
        const size_t offset = offsets_[static_cast<int>(place.tensor)][l];
        return place.In(&bytes_[offset + first * place.heads * place.width * 2],
                        KVTIDE_F16);
      };
      kvtide_request request = KVTIDE_REQUEST_INIT;
      request.cache = cache.get();
      request.tokens = std::min(kRestoredAtOnce, tokens_ - first);
      zeros.resize(request.tokens * layer.query_heads *
                   PlaceOf(layer, Role::kKeys).width);
      output.resize(request.tokens * layer.query_heads * layer.value_dim);
      request.queries.data = zeros.data();
      request.keys = rows(Role::kKeys);
      request.values = rows(Role::kValues);
      request.output.data = output.data();
      KVTIDE_RETURN_IF_ERROR(
          Called(kvtide_attend(slots.pool(), l, &request, 1, nullptr)));
    }
  }
  return cache;
}

}  // namespace kvtide::llama
