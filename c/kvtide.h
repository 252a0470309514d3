/* kvtide's C interface, for C99 and later. docs/c.md has an example.
 *
 * A function that returns a code other than KVTIDE_OK has changed nothing, and
 * kvtide_last_error then gives the cause. Handles are thread-safe. The comments
 * of the C++ headers give the rest of each contract.
 *
 * A struct that begins with struct_size may gain fields at its end. Start each
 * from its _INIT macro, and a program will work with every later library. */

#ifndef KVTIDE_C_KVTIDE_H_
#define KVTIDE_C_KVTIDE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The numbers are gRPC's. A program should be ready for its other codes too. */
typedef int32_t kvtide_code;
enum {
  KVTIDE_OK = 0,
  KVTIDE_INVALID_ARGUMENT = 3,
  KVTIDE_NOT_FOUND = 5,
  KVTIDE_RESOURCE_EXHAUSTED = 8,
  KVTIDE_FAILED_PRECONDITION = 9,
  KVTIDE_OUT_OF_RANGE = 11,
  KVTIDE_UNIMPLEMENTED = 12,
  KVTIDE_INTERNAL = 13,
  KVTIDE_UNAVAILABLE = 14,
  KVTIDE_DATA_LOSS = 15
};

/* Such as "0.1.0". */
const char* kvtide_version(void);
/* Why this thread's last failing call failed. It lasts until its next one. */
const char* kvtide_last_error(void);

/* Pools: the memory, threads and kernels that caches share. */

typedef struct kvtide_pool kvtide_pool;

/* Calls work(argument) on at least one and at most `threads` threads at once,
 * and returns when all those calls have. */
typedef void kvtide_run_function(void* context, int32_t threads,
                                 void (*work)(void* argument), void* argument);

typedef struct kvtide_pool_options {
  size_t struct_size;
  const char* device;  /* "cpu", which NULL means, "cuda" or "cuda:N". */
  const char* kernels; /* NULL for the fastest that the processor has. */
  int64_t max_bytes;   /* For all its caches together. 0 for any. */
  /* An engine whose threads spin between its own tasks can lend them here. The
   * pool then starts none. NULL for the pool's own. */
  kvtide_run_function* run;
  void* run_context;
  int64_t threads; /* 0 for one a processor, and at most 8. */
} kvtide_pool_options;
#define KVTIDE_POOL_OPTIONS_INIT \
  { sizeof(kvtide_pool_options), NULL, NULL, 0, NULL, NULL, 0 }

/* NULL options are the defaults. */
kvtide_code kvtide_pool_create(const kvtide_pool_options* options,
                               kvtide_pool** pool);
/* Its caches may outlive the handle. Freeing NULL does nothing, here and below.
 */
void kvtide_pool_free(kvtide_pool* pool);
/* Such as "avx2". It lasts as long as the handle. */
const char* kvtide_pool_kernels(const kvtide_pool* pool);
/* What forks share counts once. */
int64_t kvtide_pool_held_bytes(const kvtide_pool* pool);
/* Waits for a GPU to do all that the pool has given it. */
kvtide_code kvtide_pool_synchronize(const kvtide_pool* pool);

/* Caches: the keys and values of one sequence, under a byte budget. */

typedef struct kvtide_cache kvtide_cache;

/* One attention layer; docs/api.md describes each field. Zero means the
 * default, for all but the first three and the last. */
typedef struct kvtide_layer {
  size_t struct_size;
  int32_t query_heads;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t value_dim;
  float scale;
  float soft_cap;
  int64_t sliding_window;
  const float* sink_logits; /* query_heads of them. */
  const float* rope_frequencies;
  size_t rope_frequency_count;
  int64_t attention_chunk;
  int32_t latent;       /* 0 or 1. */
  int32_t shares_layer; /* -1 for none. */
} kvtide_layer;
#define KVTIDE_LAYER_INIT \
  { sizeof(kvtide_layer), 0, 0, 0, 0, 0, 0, 0, NULL, NULL, 0, 0, 0, -1 }

/* docs/api.md describes each option. Text is NULL for the default. Nothing
 * that it points to need outlive the call. */
typedef struct kvtide_cache_options {
  size_t struct_size;
  const kvtide_layer* layers;
  size_t layer_count;
  const char* budget; /* Such as "64MiB" or "10%". */
  int64_t max_tokens;
  const char* policy;
  const char* hot_dtype;
  int32_t sink_tokens; /* -1 for the default, here and in the next. */
  int32_t recent_tokens;
  int64_t rewind_tokens;
  const char* kv_types;
  const char* model_id;
  const char* backing;
  const char* backing_limit;
  const char* nvm_noise;
  const char* profile; /* A path. */
  /* If the cache has only some of the profile's layers: the number of each in
   * the model. */
  const int32_t* layer_numbers;
} kvtide_cache_options;
#define KVTIDE_CACHE_OPTIONS_INIT                                          \
  {                                                                        \
    sizeof(kvtide_cache_options), NULL, 0, NULL, 0, NULL, NULL, -1, -1, 0, \
        NULL, NULL, NULL, NULL, NULL, NULL, NULL                           \
  }

/* A budget under the minimum is KVTIDE_OUT_OF_RANGE. */
kvtide_code kvtide_cache_create(const kvtide_pool* pool,
                                const kvtide_cache_options* options,
                                kvtide_cache** cache);
/* Fails for what is wrong whatever the model, before there are layers. */
kvtide_code kvtide_cache_options_check(const kvtide_pool* pool,
                                       const kvtide_cache_options* options);
void kvtide_cache_free(kvtide_cache* cache);

enum { KVTIDE_F16 = 0, KVTIDE_BF16 = 1, KVTIDE_F32 = 2 };

/* An array of [tokens, heads, dim], whose last axis is contiguous. The layer
 * and the request give the shape. Strides count elements; if both are 0, the
 * whole array is contiguous. */
typedef struct kvtide_array {
  const void* data;
  int32_t dtype;
  int64_t token_stride;
  int64_t head_stride;
} kvtide_array;

/* One sequence's share of a batch. */
typedef struct kvtide_request {
  size_t struct_size;
  kvtide_cache* cache;
  int64_t tokens;
  /* [tokens, query_heads, head_dim], or value_dim + head_dim if latent. */
  kvtide_array queries;
  kvtide_array keys;   /* [tokens, kv_heads, head_dim] */
  kvtide_array values; /* [tokens, kv_heads, value_dim] */
  kvtide_array output; /* [tokens, query_heads, value_dim], which is written. */
  int64_t code;        /* Written: how this request ended. */
} kvtide_request;
#define KVTIDE_REQUEST_INIT                                    \
  {                                                            \
    sizeof(kvtide_request), NULL, 0, {NULL, KVTIDE_F32, 0, 0}, \
        {NULL, KVTIDE_F32, 0, 0}, {NULL, KVTIDE_F32, 0, 0},    \
        {NULL, KVTIDE_F32, 0, 0}, 0                            \
  }

/* For each request, attends the queries over the cached tokens of `layer` and,
 * causally, over the new keys and values; then stores those. A request that
 * fails leaves its cache as it was, and harms no other. Returns the code of the
 * first that fails, though the others have gone on. If the pool or a
 * struct_size is wrong, none is attended and no code is written. `stream` is a
 * cudaStream_t, or NULL. */
kvtide_code kvtide_attend(const kvtide_pool* pool, int32_t layer,
                          kvtide_request* requests, size_t count, void* stream);
/* Why that request of this thread's last batch failed, or "". */
const char* kvtide_request_error(size_t index);

/* Forgets the positions from `tokens` on, in every layer. */
kvtide_code kvtide_cache_truncate(kvtide_cache* cache, int64_t tokens);
/* Keeps the positions [start, end) hot, or lets them move again. */
kvtide_code kvtide_cache_pin(kvtide_cache* cache, int64_t start, int64_t end);
kvtide_code kvtide_cache_unpin(kvtide_cache* cache, int64_t start, int64_t end);
kvtide_code kvtide_cache_set_budget(kvtide_cache* cache, const char* budget);
/* Back to the state of a new cache. */
kvtide_code kvtide_cache_reset(kvtide_cache* cache);
/* A cache that behaves as a copy would, and shares its pages until they change.
 */
kvtide_code kvtide_cache_fork(const kvtide_cache* cache, kvtide_cache** fork);

/* docs/api.md describes each statistic. */
typedef struct kvtide_stats {
  size_t struct_size;
  int64_t tokens_seen;
  int64_t sealed_tokens;
  int64_t budget_bytes;
  int64_t used_bytes;
  int64_t peak_bytes;
  int64_t hot_bytes;
  int64_t warm_bytes;
  int64_t overhead_bytes;
  int64_t scratch_bytes;
  int64_t hot_windows;
  int64_t warm_windows;
  int64_t cold_windows;
  int64_t demotions;
  int64_t promotions;
  int64_t promoted_bytes;
  int64_t backing_bytes;
  int64_t backing_limit_bytes;
  int64_t recalls;
  int64_t backing_read_bytes;
  int64_t backing_faults;
  int64_t whole_tokens;
  int64_t indexed_windows;
  int64_t index_bytes;
  int64_t index_limit_bytes;
  int64_t lossless_tokens;
} kvtide_stats;
#define KVTIDE_STATS_INIT                                                    \
  {                                                                          \
    sizeof(kvtide_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, \
        0, 0, 0, 0, 0, 0, 0, 0                                               \
  }

kvtide_code kvtide_cache_stats(const kvtide_cache* cache, kvtide_stats* stats);

/* The kept tokens of one KV head, dequantized, in order. `count` gives the
 * tokens that each array has room for, and takes the number written. Room for
 * tokens_seen is enough. */
kvtide_code kvtide_cache_read(const kvtide_cache* cache, int32_t layer,
                              int32_t kv_head, int64_t* count,
                              int64_t* positions, float* keys, float* values);

/* Snapshots: a cache's whole state, which opens in any later release. */

typedef struct kvtide_snapshot kvtide_snapshot;

kvtide_code kvtide_cache_save(const kvtide_cache* cache,
                              kvtide_snapshot** snapshot);
const void* kvtide_snapshot_data(const kvtide_snapshot* snapshot);
size_t kvtide_snapshot_size(const kvtide_snapshot* snapshot);
void kvtide_snapshot_free(kvtide_snapshot* snapshot);
/* The file is whole once this succeeds, and otherwise as it was. */
kvtide_code kvtide_cache_save_file(const kvtide_cache* cache, const char* path);

/* The cache that was saved, with its options. Unless `model_id` is NULL, the
 * snapshot must have it. If the cache had a backing store, `backing` says
 * where that goes now; NULL means memory. */
kvtide_code kvtide_cache_load(const kvtide_pool* pool, const void* data,
                              size_t size, const char* model_id,
                              const char* backing, kvtide_cache** cache);
kvtide_code kvtide_cache_load_file(const kvtide_pool* pool, const char* path,
                                   const char* model_id, const char* backing,
                                   kvtide_cache** cache);
/* The same into an empty cache, whose options must mean what the saved ones do.
 */
kvtide_code kvtide_cache_restore(kvtide_cache* cache, const void* data,
                                 size_t size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* KVTIDE_C_KVTIDE_H_ */
