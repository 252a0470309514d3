# It takes ggml's functions from the program that loads it.
add_library(kvtide_llama MODULE
  device.cc
  saved_slot.cc
  served_cache.cc
  settings.cc
  slots.cc
  team.cc)
target_link_libraries(kvtide_llama PRIVATE kvtide_base kvtide::c ${CMAKE_DL_LIBS})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(kvtide_llama PRIVATE LINKER:--version-script=${exports})
set_target_properties(kvtide_llama PROPERTIES
  OUTPUT_NAME kvtide-llama INSTALL_RPATH $ORIGIN LINK_DEPENDS ${exports})
if(KVTIDE_PYTHON)
  install(TARGETS kvtide_llama LIBRARY DESTINATION kvtide/lib)
endif()
