find_package(benchmark REQUIRED)

add_executable(kvtide_bench decode_bench.cc workload.cc)
target_link_libraries(kvtide_bench PRIVATE
  kvtide_cachemgr kvtide_kernels benchmark::benchmark)
