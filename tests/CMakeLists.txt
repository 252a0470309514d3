find_package(GTest REQUIRED)
# Optimising the tests themselves costs more build time than it saves.
add_compile_options(-O0)

add_library(kvtide_test_support STATIC
  support/caches.cc
  support/rows.cc)
target_link_libraries(kvtide_test_support PUBLIC kvtide::kvtide GTest::gmock GTest::gtest_main)
target_compile_options(kvtide_test_support PRIVATE -O2)

add_executable(kvtide_tests
  cachemgr/cache_test.cc
  cachemgr/input_test.cc
  cachemgr/model_test.cc
  cachemgr/pool_test.cc
  eviction/policy_test.cc
  kernels/attention_test.cc
  kernels/format_test.cc)
target_link_libraries(kvtide_tests PRIVATE kvtide_test_support kvtide_eviction kvtide_kernels)
foreach(suite Isas Policies)
  add_test(NAME ${suite} COMMAND kvtide_tests --gtest_brief=1 --gtest_filter=${suite}/*)
endforeach()
add_test(NAME Others COMMAND kvtide_tests --gtest_brief=1 --gtest_filter=-Isas/*:Policies/*)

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
  add_subdirectory(fuzz)
endif()
