find_package(GTest REQUIRED)

add_executable(kvtide_tests
  cachemgr/cache_test.cc
  cachemgr/input_test.cc
  cachemgr/model_test.cc
  cachemgr/pool_test.cc
  eviction/policy_test.cc
  kernels/attention_test.cc
  kernels/format_test.cc
  support/caches.cc
  support/rows.cc)
target_link_libraries(kvtide_tests PRIVATE
  kvtide_cachemgr kvtide_eviction kvtide_kernels GTest::gmock GTest::gtest_main)
# Optimising the tests themselves costs more build time than it saves.
target_compile_options(kvtide_tests PRIVATE -O1)

foreach(suite Isas Policies)
  add_test(NAME ${suite} COMMAND kvtide_tests --gtest_brief=1 --gtest_filter=${suite}/*)
endforeach()
add_test(NAME Others COMMAND kvtide_tests --gtest_brief=1 --gtest_filter=-Isas/*:Policies/*)
