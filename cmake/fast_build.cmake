# KVTIDE_FAST_BUILD: precompiled headers, and ccache and mold where they are installed.
include(CheckLinkerFlag)

find_program(KVTIDE_CCACHE ccache)
if(KVTIDE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Depend mode spares a miss the preprocessor. The sloppiness admits precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros ${KVTIDE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${KVTIDE_CCACHE})
endif()

check_linker_flag(CXX -fuse-ld=mold KVTIDE_HAS_MOLD)
if(KVTIDE_HAS_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# Precompiles HEADERS for the first of TARGETS. The rest share them, and so must be optimised alike.
# Targets that are not configured are passed over.
function(precompile)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "TARGETS;HEADERS")
  set(owner "")
  foreach(target IN LISTS arg_TARGETS)
    if(NOT TARGET ${target})
      continue()
    endif()
    get_target_property(type ${target} TYPE)
    if(owner)
      target_precompile_headers(${target} REUSE_FROM ${owner})
      if(type STREQUAL EXECUTABLE)
        target_compile_options(${target} PRIVATE -fPIC)  # As the owner, a library, has it.
      endif()
    else()
      target_precompile_headers(${target} PRIVATE ${arg_HEADERS})
      set(owner ${target})
    endif()
    # A file with flags of its own must read the headers under those flags.
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cc$")
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
      get_source_file_property(flags ${source} DIRECTORY ${folder} COMPILE_OPTIONS)
      if(flags)
        set_source_files_properties(${source} DIRECTORY ${folder}
          PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endforeach()
endfunction()

# Only other projects' headers, so that no edit here compiles them again.
function(precompile_all)
  set(common <algorithm> <array> <chrono> <cmath> <deque> <filesystem> <functional> <map> <memory>
    <mutex> <numeric> <optional> <set> <span> <string> <thread> <vector>
    <absl/status/statusor.h> <absl/strings/escaping.h> <absl/strings/str_cat.h>
    <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>)
  set(protobuf <google/protobuf/generated_message_reflection.h> <google/protobuf/map_field_inl.h>
    <google/protobuf/message.h>)
  precompile(TARGETS kvtide_eviction kvtide_kernels kvtide_cachemgr
    HEADERS ${common} <absl/container/flat_hash_map.h>)
  precompile(TARGETS kvtide_contract kvtide_replay
    HEADERS ${common} ${protobuf} <nlohmann/json.hpp>)
  precompile(TARGETS kvtide-server HEADERS ${common} ${protobuf})
  precompile(
    TARGETS kvtide_test_support kvtide_tests kvtide_replay_tests kvtide_cuda_tests kvtide_c_tests
    HEADERS ${common} <gmock/gmock.h> <gtest/gtest.h> <random>)
  precompile(TARGETS kvtide_test_rig HEADERS ${common})
endfunction()

# Every template is compiled, and instrumented, once for each file that uses it. So sanitized and
# one-off builds take these targets a few files at a time, which leaves a precompiled header no use.
function(join_files)
  foreach(target kvtide_kernels kvtide_eviction kvtide_cachemgr kvtide_io kvtide_c kvtide_llama _core
      kvtide_contract kvtide_replay kvtide-replay kvtide_sessions kvtide-server kvtide_test_rig
      kvtide_tests kvtide_kernel_tests kvtide_replay_tests kvtide_cuda_tests)
    if(TARGET ${target})
      set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
    endif()
  endforeach()
endfunction()
if(KVTIDE_ONE_OFF OR KVTIDE_SANITIZE OR CMAKE_CXX_FLAGS MATCHES -fsanitize)
  cmake_language(DEFER CALL join_files)
else()
  cmake_language(DEFER CALL precompile_all)
endif()
