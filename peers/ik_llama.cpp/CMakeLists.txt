# Builds ik_llama.cpp with its native flags. scripts/peer gives PEER_SOURCE.
cmake_minimum_required(VERSION 3.22)
project(kvtide_peer C CXX)
include(../peer.cmake)
set(LLAMA_BUILD_EXAMPLES ON CACHE BOOL "")
set(LLAMA_CURL OFF CACHE BOOL "")
set(GGML_IQK_FA_ALL_QUANTS OFF CACHE BOOL "")  # That leaves f16, q8_0 and q6_0.
# The source package lacks the script that fills in its version.
file(WRITE ${PEER_SOURCE}/common/cmake/build-info-gen-cpp.cmake
  "set(BUILD_NUMBER 0)\nconfigure_file(common/build-info.cpp.in common/build-info.cpp)\n")
add_subdirectory(${PEER_SOURCE} peer)
optimise(-O1 llama)
optimise(-O0 common llama-bench)
