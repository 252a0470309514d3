add_library(kvtide_eviction STATIC
  adaptive.cc
  fixed.cc
  policy.cc
  qevict.cc
  recent.cc)
target_link_libraries(kvtide_eviction PUBLIC kvtide_base absl::function_ref)
