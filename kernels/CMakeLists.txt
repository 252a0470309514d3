add_library(kvtide_kernels STATIC
  cpu/attention_runner.cc
  cpu/cpu_backend.cc
  cpu/query_block.cc
  cpu/thread_pool.cc
  format.cc
  formats/hot.cc
  formats/int2.cc
  formats/tide.cc
  isa.cc
  reference.cc
  rope.cc
  rotation.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(kvtide_kernels PRIVATE
    avx2/attend_chunk.cc
    avx2/attend_token.cc
    avx2/rows.cc)
endif()
target_link_libraries(kvtide_kernels PUBLIC
  kvtide_base absl::function_ref Threads::Threads)
