// The device that llama.cpp sees. It calls itself a GPU, since only then is it
// given the layers' KV tensors. It claims just the operations on those, so the
// weights and all else stay with ggml's own CPU code.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>

#include "absl/strings/string_view.h"
#include "llama/ggml.h"
#include "llama/messages.h"
#include "llama/served_cache.h"
#include "llama/settings.h"

namespace kvtide::llama {
namespace {

using ggml::Tensor;

constexpr char kName[] = "KVTIDE";
// Or --fit would count the untouched tensors, and shorten the context.
constexpr size_t kClaimedBytes = size_t{1} << 44;
// The source of FLASH_ATTN_EXT that lists each sequence's cells.
constexpr int kCellLists = 5;

// One of llama.cpp's contexts. Each makes its back ends, and then its caches.
struct Context {
  ggml::Backend backend;
  std::shared_ptr<ServedCache> cache;
};

thread_local Context* newest_context = nullptr;
ggml::BufferType* buffer_type = nullptr;

// What a buffer of ours is: memory that costs nothing until it is written.
struct Mapping {
  std::byte* base;
  size_t bytes;
  std::shared_ptr<ServedCache> cache;  // If it has the tensors of one.
};

bool IsOnDevice(const Tensor& root) {
  return root.buffer != nullptr &&
         ggml_backend_buffer_get_type(root.buffer) == buffer_type;
}

KvTensor* Served(const Tensor* tensor) {
  if (tensor == nullptr) return nullptr;
  const Tensor* root = tensor->view_src == nullptr ? tensor : tensor->view_src;
  return IsOnDevice(*root) ? static_cast<KvTensor*>(root->extra) : nullptr;
}

bool Is(const Tensor& op, absl::string_view name) {
  return name == ggml::ggml_op_name(op.op);
}

bool IsView(const Tensor& op) {
  return Is(op, "NONE") || Is(op, "VIEW") || Is(op, "RESHAPE") ||
         Is(op, "PERMUTE") || Is(op, "TRANSPOSE");
}

// So that whatever reads the stock cache crashes, and does not attend zeros.
void Forbid(const Tensor& tensor) {
  const size_t page = getpagesize();
  const size_t lead = -reinterpret_cast<uintptr_t>(tensor.data) % page;
  if (ggml_nbytes(&tensor) <= lead) return;
  mprotect(static_cast<std::byte*>(tensor.data) + lead,
           (ggml_nbytes(&tensor) - lead) / page * page, PROT_NONE);
}

void InitTensor(Mapping& mapping, Tensor& tensor) {
  const std::optional<KvTensor> named = KvTensor::Named(tensor);
  if (!named || tensor.view_src != nullptr || newest_context == nullptr) return;
  std::shared_ptr<ServedCache>& cache = newest_context->cache;
  if (cache == nullptr) cache = mapping.cache = std::make_shared<ServedCache>();
  // A context's second cache has its sliding layers, which are small already.
  if (cache != mapping.cache) {
    if (named->role == Role::kKeys) cache->NoteLeftLayer();
    return;
  }
  tensor.extra = &cache->Add(*named);
  Forbid(tensor);
}

void Fill(ggml::Buffer* /*buffer*/, Tensor* tensor, uint8_t value,
          size_t offset, size_t size) {
  if (const KvTensor* served = Served(tensor)) {
    return served->owner->Forget(*served, tensor->view_offs + offset);
  }
  std::memset(static_cast<std::byte*>(tensor->data) + offset, value, size);
}

void Set(ggml::Buffer* /*buffer*/, Tensor* tensor, const void* data,
         size_t offset, size_t size) {
  if (const KvTensor* served = Served(tensor)) {
    return served->owner->Set(*served, tensor->view_offs + offset,
                              {static_cast<const std::byte*>(data), size});
  }
  std::memcpy(static_cast<std::byte*>(tensor->data) + offset, data, size);
}

void Get(ggml::Buffer* /*buffer*/, const Tensor* tensor, void* data,
         size_t offset, size_t size) {
  if (const KvTensor* served = Served(tensor)) {
    return served->owner->Get(*served, tensor->view_offs + offset,
                              {static_cast<std::byte*>(data), size});
  }
  std::memcpy(data, static_cast<std::byte*>(tensor->data) + offset, size);
}

template <int kVersion>
Mapping& MappingOf(ggml::Buffer* buffer) {
  return *static_cast<Mapping*>(
      reinterpret_cast<ggml::BufferLayout<kVersion>*>(buffer)->context);
}

template <int kVersion>
ggml::Buffer* Allocate(ggml::BufferType* type, size_t bytes) {
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  constexpr auto kMapping = MappingOf<kVersion>;
  const ggml::BufferFunctions functions = {
      .free =
          [](ggml::Buffer* buffer) {
            const std::unique_ptr<Mapping> mapping(&kMapping(buffer));
            munmap(mapping->base, mapping->bytes);
          },
      .base = [](ggml::Buffer* buffer) -> void* {
        return kMapping(buffer).base;
      },
      .init_tensor =
          [](ggml::Buffer* buffer, Tensor* tensor) {
            InitTensor(kMapping(buffer), *tensor);
            return ggml::kSuccess;
          },
      .fill = Fill,
      .set = Set,
      .get = Get,
      .clear =
          [](ggml::Buffer* buffer, uint8_t value) {
            const Mapping& mapping = kMapping(buffer);
            if (mapping.cache != nullptr) return mapping.cache->Clear();
            std::memset(mapping.base, value, mapping.bytes);
          }};
  auto* const make = reinterpret_cast<ggml::MakeBuffer<kVersion>*>(
      ggml::ggml_backend_buffer_init);
  return make(type, {functions},
              new Mapping{static_cast<std::byte*>(base), bytes}, bytes);
}

template <int kVersion>
ggml::BufferType* BufferTypeOf(ggml::Device& device) {
  static ggml::BufferTypeLayout<kVersion> type = {
      .name = [](ggml::BufferType*) { return kName; },
      .allocate = Allocate<kVersion>,
      .alignment = [](ggml::BufferType*) { return size_t{64}; },
      .is_host = [](ggml::BufferType*) { return true; },
      .device = &device};
  return reinterpret_cast<ggml::BufferType*>(&type);
}

// It must claim all that touches a served tensor, or the CPU would.
bool Supports(ggml::Device* /*device*/, const Tensor* op) {
  if (Served(op) == nullptr && std::ranges::none_of(op->src, Served)) {
    return false;
  }
  if (Is(*op, "SET_ROWS")) Served(op)->reader = nullptr;
  if (Is(*op, "PERMUTE")) Served(op)->NoteReader(*op);
  if (IsView(*op) || Is(*op, "SET_ROWS")) return true;
  if (Is(*op, "MUL_MAT") || Is(*op, "CONT")) {
    Stop("it serves only flash attention; pass -fa on");
  }
  if (Is(*op, "ROPE")) {
    Stop(
        "a context shift would turn keys that are compressed; pass "
        "--no-context-shift and a larger -c, and not --cache-reuse or -gan");
  }
  KvTensor* keys = Served(op->src[1]);
  const KvTensor* values = Served(op->src[2]);
  if (!Is(*op, "FLASH_ATTN_EXT") || keys == nullptr || values == nullptr) {
    Stop("this model applies ", ggml::ggml_op_name(op->op),
         " to its cache, which is not served; run it without kvtide");
  }
  if (op->src[kCellLists] != nullptr) {
    Stop("unified KV hides the sequences; pass -np N and --no-kv-unified");
  }
  ServedCache::Learn(*keys, *values, *op);
  return true;
}

ggml::Status Compute(ggml::Backend* /*backend*/, ggml::Graph* graph) {
  for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
    const Tensor& op = *ggml_graph_node(graph, i);
    if (ggml_is_empty(&op)) continue;
    if (Is(op, "SET_ROWS")) {
      Served(&op)->owner->SetRows(*Served(&op), op);
    } else if (Is(op, "FLASH_ATTN_EXT")) {
      const KvTensor& keys = *Served(op.src[1]);
      if (const auto status = keys.owner->Attend(keys, op); !status.ok()) {
        Say(status.message());
        return ggml::kFailed;
      }
    }
  }
  return ggml::kSuccess;
}

// llama.cpp calls it before each graph, even one with nothing for this device.
void SetThreads(ggml::Backend* backend, int threads) {
  const auto& cache = static_cast<Context*>(backend->context)->cache;
  if (cache == nullptr) {
    Stop(
        "llama.cpp has given it no layer to serve; remove -nkvo and -ngl, and "
        "use a model that has a KV cache. To leave a draft model to llama.cpp, "
        "pass --device-draft none");
  }
  cache->set_threads(threads);
}

ggml::Backend* InitBackend(ggml::Device* device, const char* /*parameters*/) {
  static uint8_t guid[16] = "kvtide-llama";
  newest_context = new Context;
  newest_context->backend = {
      .guid = &guid,
      .name = [](ggml::Backend*) { return kName; },
      .free =
          [](ggml::Backend* backend) {
            if (backend->context == newest_context) newest_context = nullptr;
            delete static_cast<Context*>(backend->context);
          },
      .compute = Compute,
      .device = device,
      .context = newest_context};
  return &newest_context->backend;
}

void Describe(ggml::Device* device, ggml::DeviceProperties* properties) {
  properties->name = kName;
  properties->description = device->description(device);
  properties->free_bytes = properties->total_bytes = kClaimedBytes;
  properties->type = ggml::kGpu;
  properties->can_map_files = true;
}

// ggml has changed these structs without changing the number, so the functions
// that came with each change tell the layout.
int HostVersion() {
  const auto has = [](const char* function) {
    return dlsym(RTLD_DEFAULT, function) != nullptr;
  };
  const int version = ggml::ggml_backend_reg_count() == 0
                          ? 0
                          : ggml::ggml_backend_reg_get(0)->api_version;
  const bool newer = version == 3;
  if ((version != 2 && !newer) || !has("ggml_backend_tensor_set_2d") ||
      has("ggml_backend_tensor_set_n") != newer ||
      has("ggml_backend_buft_alloc_buffer_n") != newer) {
    Stop("this llama.cpp has a back-end API of version ", version,
         ", in a form that kvtide does not know; use one of the builds in "
         "kvtide's docs/llama.md, or a newer kvtide");
  }
  return version;
}

ggml::Registry* MakeRegistry() {
  static ggml::Device device = {
      .name = [](ggml::Device*) { return kName; },
      .description = [](ggml::Device*) { return "a KV cache under a budget"; },
      .memory = [](ggml::Device*, size_t* free,
                   size_t* total) { *free = *total = kClaimedBytes; },
      .type = [](ggml::Device*) { return ggml::kGpu; },
      .properties = Describe,
      .init_backend = InitBackend,
      .buffer_type = [](ggml::Device*) { return buffer_type; },
      .supports_op = Supports,
      .supports_buffer_type =
          [](ggml::Device*, ggml::BufferType* type) {
            return ggml_backend_buft_is_host(type);
          }};
  static ggml::Registry registry = {
      .api_version = HostVersion(),
      .name = [](ggml::Registry*) { return kName; },
      .device_count = [](ggml::Registry*) { return size_t{1}; },
      .device = [](ggml::Registry*, size_t) { return &device; },
      .function = [](ggml::Registry*, const char* name) -> void* {
        if (absl::string_view(name) != ggml::kSetThreads) return nullptr;
        return reinterpret_cast<void*>(SetThreads);
      }};
  TheSettings();
  device.registry = &registry;
  buffer_type = registry.api_version == 2 ? BufferTypeOf<2>(device)
                                          : BufferTypeOf<3>(device);
  return &registry;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ggml::Registry* ggml_backend_init() {
  static ggml::Registry* const kRegistry = MakeRegistry();
  return kRegistry;
}

}  // namespace kvtide::llama
