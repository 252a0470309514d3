#ifndef KVTIDE_LLAMA_SERVED_CACHE_H_
#define KVTIDE_LLAMA_SERVED_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "c/kvtide.h"
#include "llama/ggml.h"
#include "llama/saved_slot.h"
#include "llama/slots.h"

namespace kvtide::llama {

class ServedCache;

// The keys or the values of one layer: llama.cpp's tensor of [width, cells,
// slots], whose memory is never touched.
struct KvTensor {
  // By its name, such as cache_k_l7. Null for any other tensor.
  static std::optional<KvTensor> Named(const ggml::Tensor& tensor);

  // Stops the program if two layers read it. ggml would give the second to the
  // CPU without asking, but it does ask about each view, in the graph's order.
  void NoteReader(const ggml::Tensor& view);

  const ggml::Tensor* tensor;
  Role role;
  int number;  // Of its layer, in the model.
  ServedCache* owner = nullptr;
  int layer = -1;  // Among those that are served.
  // For keys, once some graph attends them.
  std::optional<kvtide_layer> shape;
  const ggml::Tensor* reader = nullptr;  // Its view, since it was last written.
};

// Stands in for one of llama.cpp's KV caches: it takes the operations on its
// tensors, and turns them into calls on a kvtide cache for each slot. It stops
// the program if they mean anything but causal attention over one sequence.
class ServedCache {
 public:
  KvTensor& Add(const KvTensor& tensor);
  // A sliding layer, which llama.cpp keeps in a cache of its own.
  void NoteLeftLayer() { ++left_layers_; }
  void set_threads(int threads) { threads_ = threads; }

  // llama.cpp shows every layer's attention before it runs any.
  static void Learn(KvTensor& keys, const KvTensor& values,
                    const ggml::Tensor& attention);

  void SetRows(const KvTensor& target, const ggml::Tensor& op);
  absl::Status Attend(const KvTensor& keys, const ggml::Tensor& op);

  // These are llama.cpp's reads and writes at `offset` in the whole tensor.
  void Get(const KvTensor& source, size_t offset, std::span<std::byte> to);
  void Set(const KvTensor& target, size_t offset,
           std::span<const std::byte> from);
  void Forget(const KvTensor& target, size_t offset);
  void Clear();

 private:
  // New rows wait here for attention, as ggml may reuse their memory first.
  struct Fresh {
    int layer = -1;
    ggml::Type type = ggml::kF32;
    std::vector<std::byte> rows;
  };

  // One slot's part of a step.
  struct Share {
    int slot;
    int64_t start;
    kvtide_cache* cache;
  };

  Slots& slots();
  absl::Status BeginStep(const ggml::Tensor& op);
  void CheckMask(const ggml::Tensor* mask, int64_t tokens);
  // Where a tensor's rows lie in a saved slot. For null, where they all end.
  size_t SavedOffset(const KvTensor* tensor, int64_t tokens) const;

  std::deque<KvTensor> tensors_;
  int left_layers_ = 0;
  int threads_ = 1;
  std::unique_ptr<Slots> slots_;

  Fresh fresh_[2];              // By Role.
  std::vector<int64_t> cells_;  // Of each new row, over all the slots.
  std::vector<Share> step_;
  int next_layer_ = 0;
  const ggml::Tensor* checked_mask_ = nullptr;

  std::optional<SlotWriter> writer_;
  std::optional<SlotReader> reader_;
};

}  // namespace kvtide::llama

#endif  // KVTIDE_LLAMA_SERVED_CACHE_H_
