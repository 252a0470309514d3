add_executable(kvtide_device_bench device_bench.cc)
target_link_libraries(kvtide_device_bench PRIVATE kvtide::kvtide)
if(NOT KVTIDE_BENCH)
  return()
endif()

add_library(kvtide_contenders STATIC EXCLUDE_FROM_ALL cache_contender.cc contender.cc)
target_link_libraries(kvtide_contenders PUBLIC kvtide_cachemgr kvtide_kernels)
add_executable(kvtide_fork_bench EXCLUDE_FROM_ALL fork_bench.cc)
target_link_libraries(kvtide_fork_bench PRIVATE kvtide_contenders)

set(KVTIDE_GGML "" CACHE PATH "Holds ggml's source/, and its build/ from bench/ggml")
add_executable(kvtide_bench EXCLUDE_FROM_ALL decode_bench.cc ggml_contender.cc)
target_include_directories(kvtide_bench SYSTEM PRIVATE ${KVTIDE_GGML}/source/include)
target_link_libraries(kvtide_bench PRIVATE
  kvtide_contenders CLI11::CLI11 nlohmann_json::nlohmann_json
  ${KVTIDE_GGML}/build/ggml/src/libggml-cpu.a ${KVTIDE_GGML}/build/ggml/src/libggml-base.a)
