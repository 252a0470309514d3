// The part of ggml's binary interface that the plugin uses, for versions 2 and
// 3 of its back-end API. ggml does not install the header that defines a back
// end, and declaring the layouts here lets one file serve both versions. Each
// Unused stands for an optional function, which ggml must find null.

#ifndef KVTIDE_LLAMA_GGML_H_
#define KVTIDE_LLAMA_GGML_H_

#include <cstddef>
#include <cstdint>

namespace kvtide::llama::ggml {

struct Backend;
struct Buffer;
struct BufferType;
struct Context;
struct Device;
struct Graph;
struct Registry;

enum Type : int { kF32 = 0, kF16 = 1, kI64 = 27, kBF16 = 30 };
enum Status : int { kFailed = -1, kSuccess = 0 };
enum DeviceType : int { kCpu = 0, kGpu = 1 };

using Unused = void (*)();

struct Tensor {
  Type type;
  Buffer* buffer;
  int64_t ne[4];  // Its sizes, innermost first.
  size_t nb[4];   // Its strides, in bytes.
  int op;         // Renumbered between releases.
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  void* data;
  char name[64];
  void* extra;  // The buffer's own.
  char padding[8];
};

struct BufferFunctions {
  void (*free)(Buffer*);
  void* (*base)(Buffer*);
  Status (*init_tensor)(Buffer*, Tensor*);
  void (*fill)(Buffer*, Tensor*, uint8_t value, size_t offset, size_t size);
  void (*set)(Buffer*, Tensor*, const void* data, size_t offset, size_t size);
  void (*get)(Buffer*, const Tensor*, void* data, size_t offset, size_t size);
  Unused copies[3];
  void (*clear)(Buffer*, uint8_t value);
};

// The two structs that differ between the versions.
template <int kVersion>
struct BufferLayout {
  struct Functions {
    BufferFunctions used;
    Unused rest[kVersion == 2 ? 1 : 4];
  };

  Functions functions;
  BufferType* type;
  void* context;
  size_t size;
  int usage;
};

template <int kVersion>
struct BufferTypeLayout;

template <>
struct BufferTypeLayout<2> {
  const char* (*name)(BufferType*);
  Buffer* (*allocate)(BufferType*, size_t size);
  size_t (*alignment)(BufferType*);
  Unused sizes[2];
  bool (*is_host)(BufferType*);
  Device* device;
  void* context;
};

template <>
struct BufferTypeLayout<3> {
  const char* (*name)(BufferType*);
  Buffer* (*allocate)(BufferType*, size_t size);
  Unused allocate_tensors;
  size_t (*alignment)(BufferType*);
  Unused sizes[3];
  bool (*is_host)(BufferType*);
  Device* device;
  void* context;
};

struct Backend {
  uint8_t (*guid)[16];
  const char* (*name)(Backend*);
  void (*free)(Backend*);
  Unused copies_and_plans[10];
  Status (*compute)(Backend*, Graph*);
  Unused rest[3];
  Device* device;
  void* context;
};

struct DeviceProperties {
  const char* name;
  const char* description;
  size_t free_bytes;
  size_t total_bytes;
  DeviceType type;
  const char* id;
  bool can[4];
  bool can_map_files;  // In version 2 this is padding.
};

struct Device {
  const char* (*name)(Device*);
  const char* (*description)(Device*);
  void (*memory)(Device*, size_t* free_bytes, size_t* total_bytes);
  DeviceType (*type)(Device*);
  void (*properties)(Device*, DeviceProperties*);
  Backend* (*init_backend)(Device*, const char* parameters);
  BufferType* (*buffer_type)(Device*);
  Unused host_buffers[2];
  bool (*supports_op)(Device*, const Tensor* op);
  bool (*supports_buffer_type)(Device*, BufferType*);
  Unused rest[4];
  Registry* registry;
  void* context;
};

struct Registry {
  int api_version;
  const char* (*name)(Registry*);
  size_t (*device_count)(Registry*);
  Device* (*device)(Registry*, size_t index);
  void* (*function)(Registry*, const char* name);
  void* context;
};

struct ContextOptions {
  size_t bytes;
  void* memory;
  bool no_alloc;
};

using CustomOp = void(Tensor* result, int thread, int threads, void* argument);
using SetThreads = void(Backend*, int threads);
inline constexpr char kSetThreads[] = "ggml_backend_set_n_threads";

#pragma GCC visibility push(default)
extern "C" {

const char* ggml_op_name(int op);
const char* ggml_type_name(Type type);
size_t ggml_nbytes(const Tensor* tensor);
bool ggml_is_empty(const Tensor* tensor);
void ggml_fp32_to_fp16_row(const float* from, uint16_t* to, int64_t count);

Context* ggml_init(ContextOptions options);
void ggml_free(Context* context);
Tensor* ggml_custom_4d(Context* context, Type type, int64_t ne0, int64_t ne1,
                       int64_t ne2, int64_t ne3, Tensor** sources,
                       int source_count, CustomOp* op, int tasks,
                       void* argument);
Graph* ggml_new_graph_custom(Context* context, size_t size, bool gradients);
void ggml_build_forward_expand(Graph* graph, Tensor* tensor);
int ggml_graph_n_nodes(Graph* graph);
Tensor* ggml_graph_node(Graph* graph, int index);

size_t ggml_backend_reg_count();
Registry* ggml_backend_reg_get(size_t index);
void* ggml_backend_reg_get_proc_address(Registry* registry, const char* name);
Backend* ggml_backend_init_by_type(DeviceType type, const char* parameters);
void ggml_backend_free(Backend* backend);
Status ggml_backend_graph_compute(Backend* backend, Graph* graph);
bool ggml_backend_buft_is_host(BufferType* type);
BufferType* ggml_backend_buffer_get_type(Buffer* buffer);
// Its real type is MakeBuffer, which depends on the version.
void ggml_backend_buffer_init();

}  // extern "C"
#pragma GCC visibility pop

template <int kVersion>
using MakeBuffer = Buffer*(BufferType*,
                           typename BufferLayout<kVersion>::Functions,
                           void* context, size_t size);

}  // namespace kvtide::llama::ggml

#endif  // KVTIDE_LLAMA_GGML_H_
