# Finds what only kvtide-replay and kvtide-server need. The server links the targets kvtide_grpc and
# PkgConfig::server_libraries.

# Stops unless PACKAGE_FOUND is true for every package that follows the named arguments.
function(require program option debian_packages)
  foreach(package IN LISTS ARGN)
    if(NOT ${package}_FOUND)
      message(FATAL_ERROR
        "${program} needs ${package}. On Debian or Ubuntu: apt-get install ${debian_packages}\n"
        "To do without the program, set ${option}=OFF.")
    endif()
  endforeach()
endfunction()

# From 22 on, Protobuf links Abseil, which only its own config file knows. Debian ships none.
find_package(Protobuf CONFIG QUIET)
set(has_config_files ${Protobuf_FOUND})
if(NOT has_config_files)
  find_package(Protobuf MODULE QUIET)
endif()
find_package(OpenSSL QUIET)
find_package(CLI11 QUIET)
require(kvtide-replay KVTIDE_REPLAY "libprotobuf-dev protobuf-compiler libssl-dev libcli11-dev"
  Protobuf OpenSSL CLI11)
if(NOT KVTIDE_SERVER)
  return()
endif()

find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(hiredis QUIET hiredis)
  pkg_check_modules(prometheus-cpp QUIET prometheus-cpp-pull)
endif()
add_library(kvtide_grpc INTERFACE)
if(has_config_files)
  find_package(gRPC CONFIG QUIET)
  target_link_libraries(kvtide_grpc INTERFACE gRPC::grpc++ gRPC::grpc++_reflection)
elseif(PkgConfig_FOUND)
  pkg_check_modules(gRPC QUIET IMPORTED_TARGET grpc++)
  target_link_libraries(kvtide_grpc INTERFACE PkgConfig::gRPC grpc++_reflection)
endif()
find_program(GRPC_PLUGIN grpc_cpp_plugin)
set(grpc_cpp_plugin_FOUND ${GRPC_PLUGIN})
require(kvtide-server KVTIDE_SERVER
  "pkg-config libgrpc++-dev protobuf-compiler-grpc libhiredis-dev prometheus-cpp-dev"
  PkgConfig gRPC grpc_cpp_plugin hiredis prometheus-cpp)
pkg_check_modules(server_libraries REQUIRED QUIET IMPORTED_TARGET hiredis prometheus-cpp-pull)
