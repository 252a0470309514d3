# What the builds of both peers share.
set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_NATIVE ON CACHE BOOL "")
set(GGML_CCACHE OFF CACHE BOOL "")
add_compile_options(-w)  # The peers' warnings run to thousands of lines.

# All the arithmetic is in ggml, which keeps its own flags. The rest builds far sooner with fewer.
function(optimise level)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE ${level})
  endforeach()
endfunction()
