# Builds llama.cpp with its native flags. scripts/peer gives PEER_SOURCE.
cmake_minimum_required(VERSION 3.22)
project(kvtide_peer C CXX)
include(../peer.cmake)
foreach(part COMMON TOOLS EXAMPLES SERVER)
  set(LLAMA_BUILD_${part} ON CACHE BOOL "")
endforeach()
set(LLAMA_USE_PREBUILT_UI OFF CACHE BOOL "")  # It would be downloaded.
set(LLAMA_OPENSSL OFF CACHE BOOL "")
add_subdirectory(${PEER_SOURCE} peer)
optimise(-O1 llama)
optimise(-O0 llama-common cpp-httplib mtmd server-context llama-server-impl llama-bench-impl)
