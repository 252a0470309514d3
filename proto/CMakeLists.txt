add_library(kvtide_proto STATIC
  kvtide/v1/qevicteval.proto
  kvtide/v1/verdict.proto)
protobuf_generate(TARGET kvtide_proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(kvtide_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kvtide_proto PUBLIC protobuf::libprotobuf)
target_compile_options(kvtide_proto PRIVATE -O0)
if(NOT KVTIDE_SERVER)
  return()
endif()

# The Python client reads api.desc, and so depends on no release of protoc.
set(generated kvtide/v1/sidecar.pb.cc kvtide/v1/sidecar.grpc.pb.cc api.desc)
add_custom_command(OUTPUT ${generated}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=${GRPC_PLUGIN} --descriptor_set_out=api.desc --include_imports
          kvtide/v1/sidecar.proto
  DEPENDS kvtide/v1/sidecar.proto kvtide/v1/qevicteval.proto kvtide/v1/verdict.proto)
# gRPC serves health checks without this, but reflection would not know of them.
add_custom_command(OUTPUT grpc/health/v1/health.pb.cc
  COMMAND protobuf::protoc -I ${GRPC_PROTOS} --cpp_out=. grpc/health/v1/health.proto)
add_library(kvtide_sidecar_proto STATIC ${generated} grpc/health/v1/health.pb.cc)
target_link_libraries(kvtide_sidecar_proto PUBLIC kvtide_proto PkgConfig::grpc grpc++_reflection)
target_compile_options(kvtide_sidecar_proto PRIVATE -O0)
if(KVTIDE_PYTHON)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/api.desc DESTINATION kvtide)
endif()
