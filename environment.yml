# A compiler and every library that kvtide builds with. See docs/install.md.
name: kvtide
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pip
  - cxx-compiler
  - binutils
  - cmake
  - ninja
  - libabseil
  - nlohmann_json
  # Only kvtide-replay and kvtide-server need the rest.
  - cli11
  - libgrpc
  - libhiredis
  - libprotobuf
  - openssl
  - pkg-config
  - prometheus-cpp
