# Before 3.15, protoc refuses optional fields without this flag. Later ones ignore it.
set(protoc protobuf::protoc --experimental_allow_proto3_optional
  -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=.)

set(contract kvtide/v1/qevicteval.proto kvtide/v1/verdict.proto)
set(generated kvtide/v1/qevicteval.pb.cc kvtide/v1/qevicteval.pb.h
  kvtide/v1/verdict.pb.cc kvtide/v1/verdict.pb.h)
add_custom_command(OUTPUT ${generated} COMMAND ${protoc} ${contract} DEPENDS ${contract})
add_library(kvtide_proto STATIC ${generated})
target_include_directories(kvtide_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kvtide_proto PUBLIC protobuf::libprotobuf)
target_compile_options(kvtide_proto PRIVATE -O0)
if(NOT KVTIDE_SERVER)
  return()
endif()

# The Python client reads api.desc, and so depends on no release of protoc.
set(generated kvtide/v1/sidecar.pb.cc kvtide/v1/sidecar.pb.h
  kvtide/v1/sidecar.grpc.pb.cc kvtide/v1/sidecar.grpc.pb.h api.desc)
add_custom_command(OUTPUT ${generated}
  COMMAND ${protoc} --grpc_out=. --plugin=protoc-gen-grpc=${GRPC_PLUGIN}
          --descriptor_set_out=api.desc --include_imports kvtide/v1/sidecar.proto
  DEPENDS kvtide/v1/sidecar.proto ${contract})
set(health grpc/health/v1/health.pb.cc grpc/health/v1/health.pb.h)
add_custom_command(OUTPUT ${health}
  COMMAND ${protoc} grpc/health/v1/health.proto DEPENDS grpc/health/v1/health.proto)
add_library(kvtide_sidecar_proto STATIC ${generated} ${health})
target_link_libraries(kvtide_sidecar_proto PUBLIC kvtide_proto kvtide_grpc)
target_compile_options(kvtide_sidecar_proto PRIVATE -O0)
if(KVTIDE_PYTHON)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/api.desc DESTINATION kvtide)
endif()
