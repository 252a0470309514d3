# Even in a release build that optimises the rest less, as the demo's does.
add_compile_options($<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-O3>)

file(GLOB formats CONFIGURE_DEPENDS formats/*.cc)
add_library(kvtide_kernels STATIC
  cpu/attention_runner.cc
  cpu/cpu_backend.cc
  cpu/query_block.cc
  cpu/query_block_recall.cc
  cpu/thread_pool.cc
  cuda/attention_wave.cc
  cuda/cuda_backend.cc
  cuda/table_work.cc
  cuda/work_queue.cc
  format.cc
  ${formats}
  isa.cc
  reference.cc
  rope.cc
  rotation.cc)
# A fused multiply-add would round some codes otherwise than ggml's reference does.
set_source_files_properties(formats/ggml.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Compiles more of simd/ for an instruction set beyond the base one; see simd/target.h.
function(add_instruction_set name)
  add_library(kvtide_${name} OBJECT ${ARGN})
  string(TOUPPER ${name} macro)
  target_compile_definitions(kvtide_${name} PRIVATE KVTIDE_${macro})
  target_link_libraries(kvtide_${name} PRIVATE kvtide_base)
  target_sources(kvtide_kernels PRIVATE $<TARGET_OBJECTS:kvtide_${name}>)
endfunction()

set(base simd/attend_chunk.cc simd/attend_token.cc simd/isas.cc simd/rows.cc)
# These switch instruction sets, or draw a warning from GCC when they are included.
set_source_files_properties(${base} cpu/thread_pool.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(kvtide_kernels PRIVATE ${base})
  add_instruction_set(avx512 simd/attend_chunk.cc simd/attend_token.cc)
  add_instruction_set(avx512bw simd/attend_chunk.cc simd/attend_token.cc)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(kvtide_kernels PRIVATE ${base})
  add_instruction_set(i8mm simd/attend_chunk.cc)
endif()
target_link_libraries(kvtide_kernels PUBLIC
  kvtide_base absl::function_ref Threads::Threads)

if(KVTIDE_HAS_CUDA)
  # It sees no Abseil, which nvcc need not be able to compile.
  add_library(kvtide_cuda_kernels STATIC cuda/kernels.cu)
  target_include_directories(kvtide_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(kvtide_cuda_kernels PRIVATE --expt-relaxed-constexpr)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    # One PTX serves them all, and any other GPU compiles it for itself.
    set(code compute_80,sm_80,sm_89,sm_90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      string(APPEND code ,sm_120)
    endif()
    target_compile_options(kvtide_cuda_kernels PRIVATE -arch=compute_80 -code=${code})
  endif()
  set_target_properties(kvtide_cuda_kernels PROPERTIES CUDA_STANDARD 20)
  if(KVTIDE_TESTS)
    target_compile_options(kvtide_cuda_kernels PRIVATE
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  target_sources(kvtide_kernels PRIVATE cuda/runtime_device.cc)
  target_link_libraries(kvtide_kernels PRIVATE kvtide_cuda_kernels CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(kvtide_kernels PRIVATE cuda/no_device.cc)
endif()
