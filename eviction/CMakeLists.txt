file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(kvtide_eviction STATIC ${sources})
target_link_libraries(kvtide_eviction PUBLIC kvtide_base absl::function_ref)
