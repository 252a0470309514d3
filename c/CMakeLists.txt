add_library(kvtide_c SHARED kvtide.cc structs.cc)
target_link_libraries(kvtide_c PRIVATE kvtide_io)
target_include_directories(kvtide_c INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_definitions(kvtide_c PRIVATE KVTIDE_VERSION="${PROJECT_VERSION}")
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(kvtide_c PRIVATE LINKER:--version-script=${exports})
set_target_properties(kvtide_c PROPERTIES OUTPUT_NAME kvtide EXPORT_NAME c LINK_DEPENDS ${exports})
add_library(kvtide::c ALIAS kvtide_c)

if(KVTIDE_PYTHON)
  install(TARGETS kvtide_c LIBRARY DESTINATION kvtide/lib)
else()
  set_target_properties(kvtide_c PROPERTIES SOVERSION 1)  # A wheel can hold no link.
endif()
