#include "c/kvtide.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "c/structs.h"
#include "cachemgr/cache.h"
#include "cachemgr/setup.h"

struct kvtide_pool {
  kvtide::Pool pool;
  std::string kernels;
};

struct kvtide_cache {
  kvtide::Cache cache;
  // A copy, since options() must not be read while the budget is being set.
  std::vector<kvtide::LayerOptions> layers;
};

struct kvtide_snapshot {
  std::string bytes;
};

namespace {

using kvtide::Cache;
using kvtide::c::CheckNotNull;

thread_local std::string last_error;
thread_local std::vector<std::string> request_errors;

// The pointers that a call needs, by name.
using Needed = std::initializer_list<std::pair<const char*, const void*>>;

// No exception may pass into C.
kvtide_code Call(Needed needed, absl::FunctionRef<absl::Status()> body) {
  absl::Status status;
  try {
    for (const auto& [name, pointer] : needed) {
      status.Update(CheckNotNull(name, pointer));
    }
    if (status.ok()) status = body();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (!status.ok()) last_error = std::string(status.message());
  return status.raw_code();
}

absl::Status Hand(absl::StatusOr<Cache> made, kvtide_cache** to) {
  KVTIDE_ASSIGN_OR_RETURN(Cache cache, std::move(made));
  std::vector<kvtide::LayerOptions> layers = cache.options().layers;
  *to = new kvtide_cache{std::move(cache), std::move(layers)};
  return absl::OkStatus();
}

absl::StatusOr<kvtide::AttendRequest> ToRequest(const kvtide_request& given,
                                                int layer) {
  KVTIDE_RETURN_IF_ERROR(CheckNotNull("the request's cache", given.cache));
  auto& [cache, layers] = *given.cache;
  // The pool refuses a layer that the cache lacks.
  const int known = std::clamp<int>(layer, 0, std::ssize(layers) - 1);
  return kvtide::c::ToRequest(given, &cache, layers[known]);
}

kvtide::ExpectedModel Expected(const char* model_id) {
  if (model_id == nullptr) return {};
  return {.model_id = model_id};
}

const char* BackingOrMemory(const char* backing) {
  return backing == nullptr ? kvtide::kMemoryBacking : backing;
}

}  // namespace

const char* kvtide_version() { return KVTIDE_VERSION; }
const char* kvtide_last_error() { return last_error.c_str(); }

const char* kvtide_request_error(size_t index) {
  return index < request_errors.size() ? request_errors[index].c_str() : "";
}

kvtide_code kvtide_pool_create(const kvtide_pool_options* options,
                               kvtide_pool** pool) {
  return Call({{"pool", pool}}, [&]() -> absl::Status {
    KVTIDE_ASSIGN_OR_RETURN(const auto made, kvtide::c::CreatePool(options));
    *pool = new kvtide_pool{made, made.kernels()};
    return absl::OkStatus();
  });
}

void kvtide_pool_free(kvtide_pool* pool) { delete pool; }

const char* kvtide_pool_kernels(const kvtide_pool* pool) {
  return pool == nullptr ? "" : pool->kernels.c_str();
}

int64_t kvtide_pool_held_bytes(const kvtide_pool* pool) {
  return pool == nullptr ? 0 : pool->pool.held_bytes();
}

kvtide_code kvtide_pool_synchronize(const kvtide_pool* pool) {
  return Call({{"pool", pool}}, [&] { return pool->pool.Synchronize(); });
}

kvtide_code kvtide_cache_create(const kvtide_pool* pool,
                                const kvtide_cache_options* options,
                                kvtide_cache** cache) {
  return Call({{"pool", pool}, {"cache", cache}}, [&]() -> absl::Status {
    KVTIDE_ASSIGN_OR_RETURN(const auto taken, kvtide::c::ToOptions(options));
    return Hand(Cache::Create(taken, pool->pool), cache);
  });
}

kvtide_code kvtide_cache_options_check(const kvtide_pool* pool,
                                       const kvtide_cache_options* options) {
  return Call({{"pool", pool}}, [&]() -> absl::Status {
    KVTIDE_ASSIGN_OR_RETURN(const auto taken, kvtide::c::ToOptions(options));
    return kvtide::CheckWithoutModel(taken, pool->pool);
  });
}

void kvtide_cache_free(kvtide_cache* cache) { delete cache; }

kvtide_code kvtide_attend(const kvtide_pool* pool, int32_t layer,
                          kvtide_request* requests, size_t count,
                          void* stream) {
  request_errors.clear();
  return Call({{"pool", pool}}, [&]() -> absl::Status {
    KVTIDE_RETURN_IF_ERROR(kvtide::c::CheckRequests(requests, count));
    std::vector<absl::Status> statuses(count);
    std::vector<kvtide::AttendRequest> batch;
    for (size_t i = 0; i < count; ++i) {
      const auto request = ToRequest(requests[i], layer);
      statuses[i] = request.status();
      if (request.ok()) batch.push_back(*request);
    }
    const auto attended = pool->pool.Attend(layer, batch, {stream});
    absl::Status first;
    for (size_t i = 0, next = 0; i < count; ++i) {
      if (statuses[i].ok()) statuses[i] = attended[next++];
      requests[i].code = statuses[i].raw_code();
      request_errors.emplace_back(statuses[i].message());
      first.Update(statuses[i]);
    }
    return first;
  });
}

kvtide_code kvtide_cache_truncate(kvtide_cache* cache, int64_t tokens) {
  return Call({{"cache", cache}},
              [&] { return cache->cache.Truncate(tokens); });
}

kvtide_code kvtide_cache_pin(kvtide_cache* cache, int64_t start, int64_t end) {
  return Call({{"cache", cache}}, [&] { return cache->cache.Pin(start, end); });
}

kvtide_code kvtide_cache_unpin(kvtide_cache* cache, int64_t start,
                               int64_t end) {
  return Call({{"cache", cache}},
              [&] { return cache->cache.Unpin(start, end); });
}

kvtide_code kvtide_cache_set_budget(kvtide_cache* cache, const char* budget) {
  return Call({{"cache", cache}, {"budget", budget}},
              [&] { return cache->cache.SetBudget(budget); });
}

kvtide_code kvtide_cache_reset(kvtide_cache* cache) {
  return Call({{"cache", cache}}, [&] {
    cache->cache.Reset();
    return kvtide::CheckUsable(cache->cache);
  });
}

kvtide_code kvtide_cache_fork(const kvtide_cache* cache, kvtide_cache** fork) {
  return Call({{"cache", cache}, {"fork", fork}},
              [&] { return Hand(cache->cache.Fork(), fork); });
}

kvtide_code kvtide_cache_stats(const kvtide_cache* cache, kvtide_stats* stats) {
  return Call({{"cache", cache}}, [&]() -> absl::Status {
    KVTIDE_RETURN_IF_ERROR(kvtide::CheckUsable(cache->cache));
    return kvtide::c::WriteStats(cache->cache.stats(), stats);
  });
}

kvtide_code kvtide_cache_read(const kvtide_cache* cache, int32_t layer,
                              int32_t kv_head, int64_t* count,
                              int64_t* positions, float* keys, float* values) {
  const auto read = [&]() -> absl::Status {
    KVTIDE_ASSIGN_OR_RETURN(const auto rows, cache->cache.Read(layer, kv_head));
    if (std::ssize(rows.positions) > *count) {
      return absl::OutOfRangeError(
          absl::StrCat("count is ", *count, ", but the head keeps ",
                       rows.positions.size(), " tokens"));
    }
    *count = std::ssize(rows.positions);
    std::ranges::copy(rows.positions, positions);
    std::ranges::copy(rows.keys, keys);
    std::ranges::copy(rows.values, values);
    return absl::OkStatus();
  };
  return Call({{"cache", cache},
               {"count", count},
               {"positions", positions},
               {"keys", keys},
               {"values", values}},
              read);
}

kvtide_code kvtide_cache_save(const kvtide_cache* cache,
                              kvtide_snapshot** snapshot) {
  return Call({{"cache", cache}, {"snapshot", snapshot}},
              [&]() -> absl::Status {
                KVTIDE_ASSIGN_OR_RETURN(std::string bytes, cache->cache.Save());
                *snapshot = new kvtide_snapshot{std::move(bytes)};
                return absl::OkStatus();
              });
}

const void* kvtide_snapshot_data(const kvtide_snapshot* snapshot) {
  return snapshot == nullptr ? nullptr : snapshot->bytes.data();
}

size_t kvtide_snapshot_size(const kvtide_snapshot* snapshot) {
  return snapshot == nullptr ? 0 : snapshot->bytes.size();
}

void kvtide_snapshot_free(kvtide_snapshot* snapshot) { delete snapshot; }

kvtide_code kvtide_cache_save_file(const kvtide_cache* cache,
                                   const char* path) {
  return Call({{"cache", cache}, {"path", path}},
              [&] { return cache->cache.SaveFile(path); });
}

kvtide_code kvtide_cache_load(const kvtide_pool* pool, const void* data,
                              size_t size, const char* model_id,
                              const char* backing, kvtide_cache** cache) {
  return Call({{"pool", pool}, {"data", data}, {"cache", cache}}, [&] {
    return Hand(Cache::Load({static_cast<const char*>(data), size}, pool->pool,
                            Expected(model_id), BackingOrMemory(backing)),
                cache);
  });
}

kvtide_code kvtide_cache_load_file(const kvtide_pool* pool, const char* path,
                                   const char* model_id, const char* backing,
                                   kvtide_cache** cache) {
  return Call({{"pool", pool}, {"path", path}, {"cache", cache}}, [&] {
    return Hand(Cache::LoadFile(path, pool->pool, Expected(model_id),
                                BackingOrMemory(backing)),
                cache);
  });
}

kvtide_code kvtide_cache_restore(kvtide_cache* cache, const void* data,
                                 size_t size) {
  return Call({{"cache", cache}, {"data", data}}, [&] {
    return cache->cache.Restore({static_cast<const char*>(data), size});
  });
}
