# Optimising the tests themselves costs more build time than it saves.
add_compile_options(-O0)

# What needs no test framework.
add_library(kvtide_test_scenes STATIC support/rows.cc support/scene.cc)
target_link_libraries(kvtide_test_scenes PUBLIC kvtide_kernels)
add_library(kvtide_test_rig STATIC support/calls.cc support/rig.cc)
target_link_libraries(kvtide_test_rig PUBLIC kvtide_test_scenes kvtide::kvtide)
set_source_files_properties(support/rows.cc PROPERTIES COMPILE_OPTIONS -O2)
add_subdirectory(cuda)
if(NOT KVTIDE_TESTS)
  return()
endif()

find_package(GTest REQUIRED)
add_library(kvtide_test_support STATIC support/caches.cc)
target_link_libraries(kvtide_test_support PUBLIC kvtide_test_rig GTest::gmock GTest::gtest_main)

add_executable(kvtide_tests
  cachemgr/backing_faults_test.cc
  cachemgr/backing_test.cc
  cachemgr/cache_test.cc
  cachemgr/fork_test.cc
  cachemgr/index_test.cc
  cachemgr/input_test.cc
  cachemgr/layer_kinds_test.cc
  cachemgr/model_test.cc
  cachemgr/naive_model.cc
  cachemgr/page_table_test.cc
  cachemgr/pool_test.cc
  cachemgr/snapshot_test.cc
  cachemgr/surface.cc
  cachemgr/truncate_test.cc
  eviction/policy_test.cc)
target_link_libraries(kvtide_tests PRIVATE kvtide_test_support kvtide_eviction kvtide_kernels)
add_test(NAME Policies COMMAND kvtide_tests --gtest_brief=1 --gtest_filter=Policies/*)
add_test(NAME Others COMMAND kvtide_tests --gtest_brief=1 --gtest_filter=-Policies/*)

# Apart, so that they can be built for another processor with little else.
add_executable(kvtide_kernel_tests kernels/attention_test.cc kernels/format_test.cc)
target_link_libraries(kvtide_kernel_tests PRIVATE kvtide_test_scenes GTest::gmock GTest::gtest_main)
add_test(NAME Kernels COMMAND kvtide_kernel_tests --gtest_brief=1)

if(KVTIDE_C)
  add_executable(kvtide_c_tests c/interface_test.cc)
  target_link_libraries(kvtide_c_tests PRIVATE kvtide_test_support kvtide::c)
  target_compile_definitions(kvtide_c_tests PRIVATE KVTIDE_TESTDATA="${PROJECT_SOURCE_DIR}/testdata")
  add_test(NAME C COMMAND kvtide_c_tests --gtest_brief=1)
endif()

# The manager's own suite, over the CUDA code. The emulator takes minutes over all of it, so that
# is left to the tests whose names begin with Long.
set(manager kvtide_tests --gtest_brief=1)
set(all Backing.*:CacheTest.*:Forks.*:LayerKinds.*:Pool.*:Snapshot.*:Truncation.*:Policies/ModelTest.*)
set(short LayerKinds.Shar*:Snapshot.*:Truncation.A*:Forks.Give*:Pool.ARagged*:Pool.AnOutput*:CacheTest.AHuge*)
add_cuda_test(GpuManager cuda ${manager} --gtest_filter=BackingFaults.*:${all})
add_cuda_test(EmulatedModel forward ${manager} --gtest_filter=*/adaptive0:*/backed0:*/fixed0)
add_cuda_test(EmulatedCache reverse ${manager} --gtest_filter=${short})
add_cuda_test(LongEmulated random ${manager} --gtest_filter=${all})
add_test(NAME LongModel COMMAND ${manager} --gtest_filter=Policies/ModelTest.*)
set_tests_properties(LongModel PROPERTIES ENVIRONMENT KVTIDE_TEST_SEEDS=30)

if(KVTIDE_REPLAY)
  add_executable(kvtide_replay_tests
    replay/contract_test.cc
    replay/metrics_test.cc
    replay/replay_test.cc
    replay/trace_test.cc
    support/traces.cc)
  target_link_libraries(kvtide_replay_tests PRIVATE kvtide_test_support kvtide_replay)
  target_compile_definitions(kvtide_replay_tests PRIVATE
    KVTIDE_TESTDATA="${PROJECT_SOURCE_DIR}/testdata")
  add_test(NAME Replay COMMAND kvtide_replay_tests --gtest_brief=1)
  add_cuda_test(EmulatedReplay random kvtide_replay_tests --gtest_filter=*TheDeviceUnderTest*)
  add_subdirectory(fuzz)
endif()
