add_library(kvtide_cachemgr STATIC
  buffer.cc
  cache.cc
  internal/backends.cc
  internal/backing/exact_pages.cc
  internal/backing/medium.cc
  internal/backing/recall.cc
  internal/backing/store.cc
  internal/budget.cc
  internal/checks.cc
  internal/edits.cc
  internal/fork.cc
  internal/head_windows.cc
  internal/inspect.cc
  internal/layout.cc
  internal/memory/page_memory.cc
  internal/memory/slab_plan.cc
  internal/memory/slab_supply.cc
  internal/mover.cc
  internal/page_table.cc
  internal/pool_state.cc
  internal/profiles.cc
  internal/room.cc
  internal/routing.cc
  internal/separate_outputs.cc
  internal/sequence.cc
  internal/sliding.cc
  internal/snapshot/header.cc
  internal/snapshot/old_versions.cc
  internal/snapshot/saved_table.cc
  internal/snapshot/state.cc
  internal/snapshot/stream.cc
  internal/snapshot/table.cc
  internal/statistics.cc
  internal/step.cc
  internal/step_plan.cc
  internal/storing.cc
  options.cc
  pool.cc
  setup.cc
  size.cc
  snapshot.cc
  whole_file.cc)
target_link_libraries(kvtide_cachemgr
  PUBLIC kvtide_base
  PRIVATE kvtide_kernels kvtide_eviction absl::flat_hash_map absl::cord
  absl::inlined_vector)
add_library(kvtide::kvtide ALIAS kvtide_cachemgr)
