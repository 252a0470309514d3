#include "llama/served_cache.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "llama/messages.h"
#include "llama/settings.h"

namespace kvtide::llama {
namespace {

constexpr uint16_t kMasked = 0xfc00;  // Minus infinity, as f16.

// The sources of FLASH_ATTN_EXT. Its queries are [dim, tokens, heads, slots],
// its mask [cells, tokens, 1, slots], and its result [dim, heads, tokens,
// slots].
enum { kQueries, kKeys, kValues, kMask, kSinks };

const std::byte* BytesOf(const ggml::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.data);
}

int32_t DTypeOf(ggml::Type type) {
  if (type == ggml::kF32) return KVTIDE_F32;
  if (type == ggml::kF16) return KVTIDE_F16;
  if (type == ggml::kBF16) return KVTIDE_BF16;
  Stop("attention has an input of type ", ggml_type_name(type),
       ", which it cannot take; run this model without kvtide");
}

kvtide_array SlotOf(const ggml::Tensor& tensor, size_t slot, int token_axis) {
  const auto stride = [&](int axis) {
    return static_cast<int64_t>(tensor.nb[axis] / tensor.nb[0]);
  };
  return {BytesOf(tensor) + slot * tensor.nb[3], DTypeOf(tensor.type),
          stride(token_axis), stride(3 - token_axis)};
}

bool ShowsJustTheFirst(std::span<const uint16_t> mask, size_t visible) {
  if (visible > mask.size()) return false;
  uint16_t stray = 0;
  for (const uint16_t bias : mask.first(visible)) stray |= bias & 0x7fff;
  for (const uint16_t bias : mask.subspan(visible)) stray |= bias ^ kMasked;
  return stray == 0;
}

[[noreturn]] void StopForSharedKeys() {
  Stop(
      "layers that share their keys are not served; run this model without "
      "kvtide");
}

[[noreturn]] void StopForSharedCells() {
  Stop(
      "the cache's cells are not one sequence in order, as happens with "
      "unified KV; pass -np N and --no-kv-unified, and not --cache-reuse");
}

}  // namespace

std::optional<KvTensor> KvTensor::Named(const ggml::Tensor& tensor) {
  absl::string_view name = tensor.name;
  const bool keys = absl::ConsumePrefix(&name, "cache_k_l");
  int number = 0;
  if (!keys && !absl::ConsumePrefix(&name, "cache_v_l")) return {};
  if (!absl::SimpleAtoi(name, &number)) return {};
  return KvTensor{&tensor, keys ? Role::kKeys : Role::kValues, number};
}

void KvTensor::NoteReader(const ggml::Tensor& view) {
  // A latent is a second, narrower view of the keys.
  if (view.ne[0] * view.ne[2] != tensor->ne[0]) return;
  if (reader != nullptr && reader != &view) StopForSharedKeys();
  reader = &view;
}

KvTensor& ServedCache::Add(const KvTensor& tensor) {
  if (tensor.tensor->type != ggml::kF16) {
    Stop("the cache type is ", ggml_type_name(tensor.tensor->type),
         ", but must be f16, which kvtide then compresses; remove -ctk and "
         "-ctv");
  }
  KvTensor& added = tensors_.emplace_back(tensor);
  added.owner = this;
  return added;
}

void ServedCache::Learn(KvTensor& keys, const KvTensor& values,
                        const ggml::Tensor& attention) {
  const bool latent = &values == &keys;
  if (latent ? attention.src[kValues]->view_offs != 0 ||
                   attention.src[kValues]->ne[0] >= attention.src[kKeys]->ne[0]
             : values.role != Role::kValues || values.number != keys.number) {
    Stop(
        "its values are neither its own layer's nor a latent with a rotary "
        "part; run this model without kvtide");
  }
  if (std::bit_cast<float>(attention.op_params[1]) != 0) {
    Stop("ALiBi is not served; run this model without kvtide");
  }
  kvtide_layer shape = KVTIDE_LAYER_INIT;
  shape.query_heads = attention.src[kQueries]->ne[2];
  shape.kv_heads = attention.src[kKeys]->ne[2];
  shape.value_dim = attention.src[kValues]->ne[0];
  shape.head_dim = attention.src[kKeys]->ne[0] - (latent ? shape.value_dim : 0);
  shape.latent = latent ? 1 : 0;
  shape.scale = std::bit_cast<float>(attention.op_params[0]);
  shape.soft_cap = std::bit_cast<float>(attention.op_params[2]);
  if (const ggml::Tensor* sinks = attention.src[kSinks]) {
    shape.sink_logits = static_cast<const float*>(sinks->data);
  }
  keys.shape = shape;
}

Slots& ServedCache::slots() {
  if (slots_ != nullptr) return *slots_;
  const ggml::Tensor& any = *tensors_.front().tensor;
  Model model = {.cells = any.ne[1]};
  for (KvTensor& tensor : tensors_) {
    if (tensor.shape.has_value()) {
      model.layers.push_back(*tensor.shape);
      model.numbers.push_back(tensor.number);
    }
    if (!model.numbers.empty() && model.numbers.back() == tensor.number) {
      tensor.layer = std::ssize(model.layers) - 1;
    }
  }
  const std::vector<int32_t> numbers = model.numbers;
  // Only then may a profile have more layers.
  if (left_layers_ == 0 && tensors_.front().number == 0) model.numbers.clear();
  slots_ = std::make_unique<Slots>(std::move(model), any.ne[2]);
  const char* policy = TheSettings().cache.policy;
  Say("serving ", numbers.size(), " layers (", absl::StrJoin(numbers, " "),
      ") with ", policy == nullptr ? "adaptive" : policy, " and the ",
      kvtide_pool_kernels(slots_->pool()), " kernels, within ",
      MiB(slots_->budget_bytes()), " for each of ", any.ne[2], " slots",
      left_layers_ == 0 ? ""
                        : absl::StrCat("; llama.cpp keeps ", left_layers_,
                                       " sliding layers"));
  return *slots_;
}

void ServedCache::SetRows(const KvTensor& target, const ggml::Tensor& op) {
  slots();
  const ggml::Tensor& rows = *op.src[0];
  const ggml::Tensor& cells = *op.src[1];
  if (cells.type != ggml::kI64 || rows.ne[0] != target.tensor->ne[0]) {
    Stop(
        "llama.cpp writes this cache in a way that is not served; pass -fa on");
  }
  const auto* first = static_cast<const int64_t*>(cells.data);
  cells_.assign(first, first + cells.ne[0]);
  Fresh& fresh = fresh_[static_cast<int>(target.role)];
  fresh.layer = target.layer;
  fresh.type = rows.type;
  const size_t row_bytes = rows.ne[0] * rows.nb[0];
  fresh.rows.resize(rows.ne[1] * row_bytes);
  for (int64_t t = 0; t < rows.ne[1]; ++t) {
    std::memcpy(&fresh.rows[t * row_bytes], BytesOf(rows) + t * rows.nb[1],
                row_bytes);
  }
}

absl::Status ServedCache::BeginStep(const ggml::Tensor& op) {
  const ggml::Tensor& queries = *op.src[kQueries];
  const int64_t tokens = queries.ne[1];
  const int64_t slot_cells = slots_->model().cells;
  if (std::ssize(cells_) != tokens * queries.ne[3]) StopForSharedCells();
  step_.clear();
  for (size_t first = 0; first < cells_.size(); first += tokens) {
    for (int64_t t = 0; t < tokens; ++t) {
      if (cells_[first + t] != cells_[first] + t) StopForSharedCells();
    }
    step_.push_back({static_cast<int>(cells_[first] / slot_cells),
                     cells_[first] % slot_cells});
  }
  CheckMask(op.src[kMask], tokens);
  slots_->UseThreads(threads_);
  for (auto& [slot, start, cache] : step_) {
    KVTIDE_ASSIGN_OR_RETURN(cache, slots_->BeginStep(slot, start, tokens));
  }
  next_layer_ = 0;
  return absl::OkStatus();
}

void ServedCache::CheckMask(const ggml::Tensor* mask, int64_t tokens) {
  bool causal = mask != nullptr && mask->type == ggml::kF16 && mask->ne[2] == 1;
  for (size_t s = 0; causal && s < step_.size(); ++s) {
    for (int64_t t = 0; causal && t < tokens; ++t) {
      const auto* row = reinterpret_cast<const uint16_t*>(
          BytesOf(*mask) + s * mask->nb[3] + t * mask->nb[1]);
      causal =
          ShowsJustTheFirst({row, row + mask->ne[0]}, step_[s].start + t + 1);
    }
  }
  if (!causal) {
    Stop(
        "the attention mask is not causal over one sequence. For unified KV, "
        "pass -np N and --no-kv-unified; for images, --no-mmproj; for a draft "
        "model, --device-draft none; for llama-embedding, --attention causal; "
        "and for a sliding model, remove -ngl");
  }
  checked_mask_ = mask;
}

absl::Status ServedCache::Attend(const KvTensor& keys, const ggml::Tensor& op) {
  if (keys.layer < 0) StopForSharedKeys();
  const kvtide_layer& layer = slots_->model().layers[keys.layer];
  for (Fresh& fresh : std::span(fresh_, layer.latent != 0 ? 1 : 2)) {
    if (std::exchange(fresh.layer, -1) != keys.layer) StopForSharedKeys();
  }
  const ggml::Tensor& queries = *op.src[kQueries];
  const int64_t tokens = queries.ne[1];
  if (keys.layer == 0) KVTIDE_RETURN_IF_ERROR(BeginStep(op));
  if (keys.layer != next_layer_++) {
    Stop("this model skips layers, or reorders them; run it without kvtide");
  }
  if (op.src[kMask] != checked_mask_) CheckMask(op.src[kMask], tokens);

  std::vector<kvtide_request> requests(step_.size(), KVTIDE_REQUEST_INIT);
  for (size_t s = 0; s < step_.size(); ++s) {
    const auto share_of = [&](Role role) {
      const RowPlace place = PlaceOf(layer, role);
      const Fresh& fresh = fresh_[static_cast<int>(place.tensor)];
      return place.In(&fresh.rows[fresh.rows.size() / step_.size() * s],
                      DTypeOf(fresh.type));
    };
    kvtide_request& request = requests[s];
    request.cache = step_[s].cache;
    request.tokens = tokens;
    request.queries = SlotOf(queries, s, /*token_axis=*/1);
    request.keys = share_of(Role::kKeys);
    request.values = share_of(Role::kValues);
    request.output = SlotOf(op, s, /*token_axis=*/2);
  }
  KVTIDE_RETURN_IF_ERROR(Called(kvtide_attend(
      slots_->pool(), keys.layer, requests.data(), requests.size(), nullptr)));
  if (next_layer_ == std::ssize(slots_->model().layers)) {
    for (const Share& share : step_) slots_->EndStep(share.slot);
  }
  return absl::OkStatus();
}

size_t ServedCache::SavedOffset(const KvTensor* tensor, int64_t tokens) const {
  size_t offset = 0;
  for (const Role role : {Role::kKeys, Role::kValues}) {
    for (const KvTensor& earlier : tensors_) {
      if (earlier.role != role) continue;
      if (&earlier == tensor) return offset;
      offset += tokens * earlier.tensor->nb[1];
    }
  }
  return offset;
}

void ServedCache::Get(const KvTensor& source, size_t offset,
                      std::span<std::byte> to) {
  const size_t* strides = source.tensor->nb;
  const int64_t tokens = to.size() / strides[1];
  if (offset % strides[2] != 0) StopForSharedCells();
  Slots& own = slots();
  const Piece piece = {source.layer, source.role, SavedOffset(&source, tokens)};
  const size_t bytes = SavedOffset(nullptr, tokens);
  if (piece.offset == 0) {
    writer_.emplace(own.model(), own.Prefix(offset / strides[2], tokens),
                    tokens, to.size(), bytes);
  }
  if (!writer_.has_value()) StopForSharedCells();
  writer_->Write(piece, to);
  if (piece.offset + to.size() == bytes) writer_.reset();
}

void ServedCache::Set(const KvTensor& target, size_t offset,
                      std::span<const std::byte> from) {
  const ggml::Tensor& tensor = *target.tensor;
  const int slot = offset / tensor.nb[2];
  const int64_t tokens = from.size() / tensor.nb[1];
  if (offset % tensor.nb[2] != 0) StopForSharedCells();
  Slots& own = slots();
  const Piece piece = {target.layer, target.role, SavedOffset(&target, tokens)};
  // A copy between slots comes as a write from the tensor's own memory.
  const size_t source = reinterpret_cast<uintptr_t>(from.data()) -
                        reinterpret_cast<uintptr_t>(tensor.data);
  if (source < ggml_nbytes(&tensor)) {
    if (piece.offset == 0) own.Copy(source / tensor.nb[2], slot);
    return;
  }
  if (piece.offset == 0) {
    Forget(target, offset);
    reader_.emplace(tokens);
  }
  if (!reader_.has_value() || reader_->tokens() != tokens) StopForSharedCells();
  reader_->Read(piece, from);
  if (piece.offset + from.size() < SavedOffset(nullptr, tokens)) return;
  own.Replace(slot, reader_->Finish(own));
  reader_.reset();
}

void ServedCache::Forget(const KvTensor& target, size_t offset) {
  slots().Replace(offset / target.tensor->nb[2],
                  absl::DataLossError("a saved slot was only partly restored"));
}

void ServedCache::Clear() {
  if (slots_ != nullptr) slots_->Clear();
}

}  // namespace kvtide::llama
