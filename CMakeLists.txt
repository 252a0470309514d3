cmake_minimum_required(VERSION 3.22)
project(kvtide LANGUAGES CXX)

option(KVTIDE_TESTS "Build the tests" OFF)
option(KVTIDE_BENCH "Build the benchmarks" OFF)
option(KVTIDE_PYTHON "Build the Python extension" OFF)
option(KVTIDE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wold-style-cast -Wno-missing-field-initializers -fno-math-errno)
if(KVTIDE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(absl QUIET)
if(NOT absl_FOUND)
  message(FATAL_ERROR
    "kvtide needs Abseil. On Debian or Ubuntu: apt-get install libabsl-dev")
endif()

# What every target of the project needs.
add_library(kvtide_base INTERFACE)
target_compile_features(kvtide_base INTERFACE cxx_std_20)
target_include_directories(kvtide_base INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(kvtide_base INTERFACE
  absl::status absl::statusor absl::strings absl::str_format)

add_subdirectory(kernels)
add_subdirectory(eviction)
add_subdirectory(cachemgr)
if(KVTIDE_PYTHON)
  add_subdirectory(python)
endif()
if(KVTIDE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(KVTIDE_BENCH)
  add_subdirectory(bench)
endif()
