add_library(kvtide_proto STATIC
  kvtide/v1/qevicteval.proto
  kvtide/v1/verdict.proto)
protobuf_generate(TARGET kvtide_proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(kvtide_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kvtide_proto PUBLIC protobuf::libprotobuf)
target_compile_options(kvtide_proto PRIVATE -O0)
