add_library(kvtide_cachemgr STATIC
  buffer.cc
  cache.cc
  internal/arena.cc
  internal/backends.cc
  internal/backing/exact_pages.cc
  internal/backing/medium.cc
  internal/backing/store.cc
  internal/budget.cc
  internal/checks.cc
  internal/inspect.cc
  internal/layout.cc
  internal/page_store.cc
  internal/pool_state.cc
  internal/profiles.cc
  internal/sequence.cc
  internal/snapshot_format.cc
  internal/snapshot_state.cc
  internal/stretch.cc
  options.cc
  pool.cc
  setup.cc
  size.cc
  snapshot_file.cc)
target_link_libraries(kvtide_cachemgr
  PUBLIC kvtide_base
  PRIVATE kvtide_kernels kvtide_eviction absl::flat_hash_map absl::flat_hash_set)
add_library(kvtide::kvtide ALIAS kvtide_cachemgr)
