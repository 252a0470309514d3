# What serves a step, which a fuzzer needs too.
add_library(kvtide_sessions STATIC
  reservation.cc
  session.cc
  step.cc
  step_socket.cc)
target_link_libraries(kvtide_sessions PUBLIC
  kvtide::kvtide kvtide_sidecar_proto absl::time PkgConfig::server_libraries)

add_executable(kvtide-server
  addresses.cc
  descriptor_receiver.cc
  grpc_server.cc
  handlers.cc
  main.cc
  messages.cc
  registry.cc
  rescuer.cc
  serve.cc
  shared_memory.cc
  snapshot_handlers.cc
  stores/directory_store.cc
  stores/inventory.cc
  stores/ledger.cc
  stores/snapshot_store.cc
  stores/valkey_client.cc
  stores/valkey_layout.cc
  stores/valkey_reader.cc
  stores/valkey_store.cc
  tenants.cc
  turns.cc)
target_link_libraries(kvtide-server PRIVATE
  kvtide_sessions kvtide_contract absl::cleanup absl::synchronization CLI11::CLI11 OpenSSL::SSL)
# Its time goes in the library and in gRPC.
target_compile_options(kvtide_sessions PRIVATE -O1)
target_compile_options(kvtide-server PRIVATE -O1)
install(TARGETS kvtide-server RUNTIME DESTINATION ${KVTIDE_PROGRAMS})
