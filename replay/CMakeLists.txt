add_library(kvtide_replay STATIC
  arm.cc
  contract/adjudicate.cc
  contract/digest.cc
  contract/emit.cc
  exact.cc
  host.cc
  io/files.cc
  io/json.cc
  io/proto_json.cc
  io/safetensors.cc
  metrics.cc
  replay.cc
  report/charts.cc
  report/page.cc
  report/table.cc
  statistics.cc
  trace.cc
  verdict.cc)
target_link_libraries(kvtide_replay PUBLIC
  kvtide::kvtide kvtide_proto absl::cleanup absl::time
  nlohmann_json::nlohmann_json OpenSSL::Crypto)
target_compile_definitions(kvtide_replay PUBLIC KVTIDE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(exact.cc PROPERTIES COMPILE_OPTIONS -ffast-math)

add_executable(kvtide-replay
  cli/adjudicate_command.cc
  cli/main.cc
  cli/replay_command.cc)
target_link_libraries(kvtide-replay PRIVATE kvtide_replay CLI11::CLI11)
target_compile_options(kvtide-replay PRIVATE -O1)
if(KVTIDE_PYTHON)
  install(TARGETS kvtide-replay RUNTIME DESTINATION kvtide/bin)
else()
  install(TARGETS kvtide-replay)
endif()
