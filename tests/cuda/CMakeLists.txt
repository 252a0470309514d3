# Gives a test the label `cuda`, and a device; see tests/support/rig.h.
function(add_cuda_test name device)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES
    LABELS cuda ENVIRONMENT KVTIDE_TEST_DEVICE=${device} SKIP_RETURN_CODE 77)
endfunction()

add_library(kvtide_cuda_comparisons STATIC comparisons.cc)
target_link_libraries(kvtide_cuda_comparisons PUBLIC kvtide_test_rig)
add_executable(kvtide_cuda_check check_main.cc)
target_link_libraries(kvtide_cuda_check PRIVATE kvtide_cuda_comparisons)
if(NOT KVTIDE_TESTS OR CMAKE_CROSSCOMPILING OR CMAKE_CXX_FLAGS MATCHES -fsanitize=thread)
  return()
endif()

find_package(Boost REQUIRED CONFIG COMPONENTS context)
add_library(kvtide_emulator STATIC block_runner.cc emulated_device.cc warp_operations.cc)
target_link_libraries(kvtide_emulator PRIVATE kvtide_base Boost::context)
target_compile_options(kvtide_emulator PRIVATE -O2 -fno-strict-aliasing)
target_link_libraries(kvtide_test_rig PRIVATE kvtide_emulator)
target_compile_definitions(kvtide_test_rig PRIVATE KVTIDE_EMULATOR)

add_executable(kvtide_cuda_tests device_test.cc emulator_test.cc)
target_link_libraries(kvtide_cuda_tests PRIVATE
  kvtide_test_support kvtide_cuda_comparisons kvtide_emulator)

add_cuda_test(Emulator random kvtide_cuda_tests --gtest_brief=1)
foreach(order forward reverse random)
  add_cuda_test(EmulatedKernels_${order} ${order} kvtide_cuda_check)
endforeach()
add_cuda_test(GpuKernels cuda kvtide_cuda_check)
