# The part that the sidecar shares.
add_library(kvtide_contract STATIC
  contract/adjudicate.cc
  contract/digest.cc
  io/file_digest.cc
  io/proto_json.cc)
target_link_libraries(kvtide_contract PUBLIC kvtide_io kvtide_proto OpenSSL::Crypto)
target_compile_definitions(kvtide_contract PUBLIC KVTIDE_VERSION="${PROJECT_VERSION}")

add_library(kvtide_replay STATIC
  cache_runner.cc
  contract/emit.cc
  exact.cc
  host.cc
  io/safetensors.cc
  metrics.cc
  replay.cc
  report/charts.cc
  report/page.cc
  report/table.cc
  statistics.cc
  trace.cc
  verdict.cc)
target_link_libraries(kvtide_replay PUBLIC kvtide_contract absl::time)
set_source_files_properties(exact.cc PROPERTIES COMPILE_OPTIONS -ffast-math)

add_executable(kvtide-replay
  cli/adjudicate_command.cc
  cli/main.cc
  cli/replay_command.cc)
target_link_libraries(kvtide-replay PRIVATE kvtide_replay CLI11::CLI11)
target_compile_options(kvtide-replay PRIVATE -O1)
install(TARGETS kvtide-replay RUNTIME DESTINATION ${KVTIDE_PROGRAMS})
