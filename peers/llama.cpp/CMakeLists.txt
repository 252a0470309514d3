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
# Most of the time goes to the same headers and templates, over and again.
set_target_properties(llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 30)
set_source_files_properties(${PEER_SOURCE}/common/json.cpp ${PEER_SOURCE}/common/chat-tts-norm.cpp
  TARGET_DIRECTORY llama-common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Their names clash.
target_precompile_headers(llama PRIVATE <algorithm> <cmath> <functional> <map> <memory> <set>
  <sstream> <string> <unordered_map> <vector>)
