# Users' files, which the C interface reads too.
add_library(kvtide_io STATIC files.cc json.cc profile.cc text.cc)
target_link_libraries(kvtide_io PUBLIC kvtide::kvtide absl::cleanup nlohmann_json::nlohmann_json)
