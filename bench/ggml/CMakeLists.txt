# Builds the benchmark's peer with its native flags. `make bench` gives GGML_SOURCE.
cmake_minimum_required(VERSION 3.22)
project(kvtide_peer C CXX)
set(CMAKE_BUILD_TYPE Release)
option(BUILD_SHARED_LIBS "" OFF)
option(GGML_NATIVE "" ON)
option(GGML_OPENMP "" OFF)  # It is timed on one thread.
add_subdirectory(${GGML_SOURCE} ggml)
