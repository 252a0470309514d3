add_executable(kvtide_device_bench device_bench.cc)
target_link_libraries(kvtide_device_bench PRIVATE kvtide::kvtide)
if(NOT KVTIDE_BENCH)
  return()
endif()

find_package(benchmark REQUIRED)

add_executable(kvtide_bench decode_bench.cc workload.cc)
target_link_libraries(kvtide_bench PRIVATE
  kvtide_cachemgr kvtide_kernels benchmark::benchmark)
