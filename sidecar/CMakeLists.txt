add_executable(kvtide-server
  addresses.cc
  descriptor_receiver.cc
  directory_store.cc
  grpc_server.cc
  handlers.cc
  main.cc
  messages.cc
  registry.cc
  serve.cc
  session.cc
  shared_memory.cc
  snapshot_store.cc
  step.cc
  step_socket.cc
  tenants.cc
  valkey_store.cc)
target_link_libraries(kvtide-server PRIVATE
  kvtide::kvtide kvtide_contract kvtide_sidecar_proto absl::cleanup
  absl::synchronization absl::time CLI11::CLI11 PkgConfig::server_libraries)
# Its time goes in the library and in gRPC.
target_compile_options(kvtide-server PRIVATE -O1)
install(TARGETS kvtide-server RUNTIME DESTINATION ${KVTIDE_PROGRAMS})
