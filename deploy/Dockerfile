# From the repository's root: docker build -f deploy/Dockerfile -t kvtide-server .

FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
      g++ cmake ninja-build pkg-config libabsl-dev libprotobuf-dev protobuf-compiler \
      libgrpc++-dev protobuf-compiler-grpc libhiredis-dev prometheus-cpp-dev \
      libssl-dev nlohmann-json3-dev libcli11-dev
COPY . /source
RUN cmake -S /source -B /build -G Ninja -DKVTIDE_CUDA=OFF \
 && cmake --build /build --target kvtide-server

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
      libgrpc++1.51 libhiredis0.14 libprometheus-cpp-pull1.0 libssl3 ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 1000 -g 1000 /run/kvtide /var/lib/kvtide
COPY --from=build /build/sidecar/kvtide-server /usr/local/bin/
USER 1000:1000
ENTRYPOINT ["kvtide-server"]
CMD ["--listen", "unix:/run/kvtide/kvtide.sock", "--store", "/var/lib/kvtide"]
