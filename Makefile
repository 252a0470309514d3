# Every target installs what it lacks, and says so. See docs/development.md.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# A dependency's plugin may be missing from the release that the oldest transformers takes.
PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q
# One worker a core, so torch needs no threads of its own.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(PYTEST) -p xdist -n $(JOBS) --dist worksteal
VLLM_PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(VENV)/vllm/bin/python -m pytest -q
OLDEST_TRANSFORMERS := 5.17.0

LIBRARY_PACKAGES := ca-certificates g++ cmake ninja-build libabsl-dev nlohmann-json3-dev \
  python3 python3-dev python3-venv
REPLAY_PACKAGES := libprotobuf-dev protobuf-compiler libssl-dev libcli11-dev
PROGRAM_PACKAGES := $(REPLAY_PACKAGES) \
  pkg-config libgrpc++-dev protobuf-compiler-grpc libhiredis-dev prometheus-cpp-dev
# A conda environment with a compiler, such as environment.yml's, has the libraries too.
INSTALL_LIBRARIES := $(if $(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/bin/c++)),:,scripts/install-system)
TEST_PACKAGES := libgtest-dev libgmock-dev libboost-context-dev redis-server openssl tmux
# Ubuntu 22.04's clang brings its own.
CLANG_RUNTIME = $(if $(shell grep -s =jammy /etc/os-release),,libclang-rt-dev)
# ON compiles many files as one, which suits a tree that nobody will edit.
ONE_OFF ?= OFF
CONFIGURE := cmake -G Ninja -DKVTIDE_FAST_BUILD=ON -DKVTIDE_ONE_OFF=$(ONE_OFF) -DKVTIDE_TESTS=ON
CTEST := ctest --output-on-failure -j $(JOBS) --test-dir
# Where the demo looks for torch's CPU build, if there is no GPU. Empty for nowhere.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
TORCH = '$(shell grep -o 'torch>=[0-9.]*' pyproject.toml)'
SYSTEM ?= debian-12
SYSTEMS ?= build/systems
TARGETS ?= ONE_OFF=ON demo test
WHEEL_SYSTEM := ubuntu-22.04
WHEEL_PYTHONS ?= 3.10 3.11 3.12 3.13 3.14
FUZZ_SECONDS ?= 120
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ASK ?= examples/handbook.txt --ask all --passages 1
PEERS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvtide
peer = PYTHON=$(BIN)/python JOBS=$(JOBS) scripts/peer $(1) $(PEERS)/$(1) $(2)
LLAMA_PROGRAMS := llama-bench llama-cli llama-completion llama-embedding llama-perplexity llama-server
DOWNLOADS = $(VENV)/.torch $(VENV)/oldest/.done peer-sources chromium conda-llama conda-valkey
build_demo = cmake -G Ninja -B build/demo --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG' \
  -DKVTIDE_FAST_BUILD=ON -DKVTIDE_ONE_OFF=ON -DKVTIDE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
  -DKVTIDE_CUDA=OFF -DKVTIDE_C=OFF -DKVTIDE_SERVER=OFF -DKVTIDE_REPLAY=$(1) && \
  cmake --build build/demo -j $(JOBS)
INSTALL_DEMO = $(PIP) --no-compile --no-build-isolation -Cbuild-dir=build/demo -Ccmake.define.KVTIDE_C=OFF -e '.[hf]'
# What runs under ThreadSanitizer. It is slow, so test-long has the rest.
RACES ?= Pool.*:BackingFaults.OneCache*:Policies/ModelTest.*/backed0
SERVER_RACES ?= tests/python/test_sidecar.py tests/python/test_sidecar_deadlines.py tests/python/test_sidecar_leases.py
# Those that wait for servers come early, while clang-tidy can use the time.
CHECKS := quick-lint test-cpp test-python test-races test-sanitize test-cuda test-llama
CXX_FOLDERS := base kernels eviction cachemgr replay sidecar c llama python tests bench
CXX_FILES = $(shell find $(CXX_FOLDERS) -name '*.cc' -o -name '*.h' -o -name '*.cu*')
NVCC = $(shell command -v nvcc)
NEEDS_NVCC = $(if $(NVCC),,kernels/cuda/runtime_device.cc bench/device_bench.cc)
TIDY_FILES = $(filter-out $(NEEDS_NVCC),$(filter %.cc,$(CXX_FILES)))
JOINED = $(shell sed -n 's/.*"file": "\(.*unity_.*\)".*/\1/p' build/release/compile_commands.json)
IN_JOINED = $(if $(JOINED),$(shell sed -n 's|.include "$(CURDIR)/\(.*\)"|\1|p' $(JOINED)))

.PHONY: demo test test-cpp test-sanitize test-cuda gpu-kit test-gpu test-python test-races test-package \
  test-arm test-llama test-long test-families test-fresh test-vllm fuzz lint quick-lint tidy format bench bench-gpu \
  bench-llama bench-quality install build build-sanitize build-races peer-sources chromium conda-llama \
  conda-valkey test-smoke wheel wheel-here clean demo-packages demo-core demo-replay
.NOTPARALLEL:

# It builds only what it needs, and the replay only after its answers. A whole build stays whole.
demo: $(VENV)/.tools
ifeq ($(wildcard build/release/build.ninja),)
	@echo "Step 1 of 3: compiling kvtide, while torch and transformers are installed"
	@printf '%s\n' demo-core demo-packages | xargs -P 2 -L 1 $(MAKE) --no-print-directory
	@$(INSTALL_DEMO)
else
	@echo "Step 1 of 3: bringing the build up to date"
	@$(MAKE) --no-print-directory install
endif
	@printf '\nStep 2 of 3: a small model reads a document, and is questioned\n'
	@$(BIN)/python examples/demo.py
	@printf '\nStep 3 of 3: the same document as a trace, replayed with no model loaded\n'
	@[ -e build/release/build.ninja ] || $(MAKE) --no-print-directory demo-replay
	@$(BIN)/kvtide record HuggingFaceTB/SmolLM2-135M-Instruct examples/handbook.txt \
	  --layers 2,7,12,17,22,27 -o build/handbook.safetensors
	@$(BIN)/kvtide replay build/handbook.safetensors --budget 10% --html build/handbook.html
	@printf '\nThe same as a page: build/handbook.html\n'

demo-packages:
	@if [ -n '$(TORCH_CPU_INDEX)' ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  $(PIP) --retries 0 --no-deps --index-url '$(TORCH_CPU_INDEX)' $(TORCH) 2>/dev/null || \
	  echo "torch's CPU build is not to be had, so this takes the usual one, of about 6 GB"; \
	fi
	@$(BIN)/python -m pip install --disable-pip-version-check --no-compile $(TORCH) \
	  '$(shell grep -o 'transformers>=[0-9.,<]*' pyproject.toml)'

demo-core:
	@$(call build_demo,OFF)

demo-replay:
	@$(INSTALL_LIBRARIES) $(REPLAY_PACKAGES)
	@$(call build_demo,ON)
	@$(INSTALL_DEMO)

# pip keeps only one core busy, so it runs beside the compiler. clang-tidy and the Arm tests then
# take whatever time the others leave idle.
test: $(VENV)/.dev
	printf '%s\n' 'build build-sanitize build-races' '$(DOWNLOADS)' | xargs -P 2 -L 1 $(MAKE)
	printf '%s\n' 'nice -n 19 $(MAKE) tidy test-arm' '$(MAKE) $(CHECKS)' | xargs -P 2 -L 1 env

test-cpp: build
	$(CTEST) build/release -LE cuda -E Long

test-sanitize: build-sanitize
	KVTIDE_TEST_SEEDS=1 $(CTEST) build/sanitize -LE cuda -E Long

# Where there is an nvcc, building has compiled the kernels and refused any register spill. The
# emulator needs none. The manager's suite is too slow on it to be sanitized as well.
test-cuda: build build-sanitize $(if $(NVCC),$(VENV)/cuda/.done)
ifneq ($(NVCC),)
	nvcc -I. -I$(VENV)/cuda/cutlass_library/source/include tests/cuda/cute_layouts.cu -o build/cute_layouts
	build/cute_layouts
endif
	$(CTEST) build/release -L cuda -E 'EmulatedKernels_random|Long'
	$(CTEST) build/sanitize -R EmulatedKernels_random

# The Arm kernels are linted here, as only this build compiles them.
test-arm: $(VENV)/.dev
	JOBS=$(JOBS) scripts/test-arm
	sed 's/ -Winvalid-pch -include [^ ]*//' -i build/arm/compile_commands.json
	printf '%s\n' kernels/simd/*.cc | xargs -P $(JOBS) -L 1 $(BIN)/clang-tidy -p build/arm --quiet

# Every program of conda-forge's build, and the smallest of a build from source.
test-llama: install $(VENV)/.dev conda-llama
	$(call peer,llama.cpp,llama-completion)
	KVTIDE_TEST_PEERS=$(PEERS) $(PARALLEL_PYTEST) tests/llama -m 'not long'

# What is slow and seldom fails: run it after a change to the manager or to the commands.
test-long: build build-races install conda-valkey
	$(CTEST) build/release -R Long
	$(MAKE) test-races RACES='Policies/ModelTest.*' SERVER_RACES='tests/python/test_sidecar*.py'
	KVTIDE_TEST_PEERS=$(PEERS) $(PARALLEL_PYTEST) -m long
	$(call peer,llama.cpp,$(LLAMA_PROGRAMS))
	KVTIDE_TEST_PEERS=$(PEERS) $(PARALLEL_PYTEST) tests/llama -m long

# Every architecture of transformers that generates text, or those in FAMILIES. The whole writes docs/families.md.
test-families: install
	OMP_NUM_THREADS=1 PYTHONPATH=tests/python $(BIN)/python tests/families/sweep.py --jobs $(JOBS) $(FAMILIES)

gpu-kit: install
	PYTHON=$(BIN)/python JOBS=$(JOBS) scripts/gpu-kit build/gpu-kit

test-gpu: gpu-kit
	PYTHON=$(BIN)/python build/gpu-kit/run

test-python: install $(VENV)/.dev $(VENV)/oldest/.done chromium conda-valkey
	PYTHONPATH=$(abspath $(VENV))/oldest $(PARALLEL_PYTEST) tests/python/test_hf*.py
	KVTIDE_TEST_PEERS=$(PEERS) $(PARALLEL_PYTEST) -m 'not long'

# Under ThreadSanitizer: the manager's threaded tests, with every access checked; then the sidecar's.
# Debian's gRPC and Abseil are not built with it, so their own locks are invisible, and what they
# allocate and copy would show as races. For the server alone, accesses inside the C library, such
# as memcpy's, are therefore left out.
test-races: build-races install conda-valkey
	seq 0 $$(($(JOBS) - 1)) | TSAN_OPTIONS=halt_on_error=1 GTEST_TOTAL_SHARDS=$(JOBS) \
	  xargs -P $(JOBS) -I % env GTEST_SHARD_INDEX=% \
	  build/races/tests/kvtide_tests --gtest_brief=1 --gtest_filter='$(RACES)'
	KVTIDE_TEST_PEERS=$(PEERS) KVTIDE_TEST_SERVER=$(abspath build/races/sidecar/kvtide-server) \
	  TSAN_OPTIONS='halt_on_error=1 ignore_interceptors_accesses=1' \
	  $(PARALLEL_PYTEST) $(SERVER_RACES) -m 'not long'

test-package: $(VENV)/.dev
	@scripts/install-system git ccache
	@$(PIP) build auditwheel patchelf wheel
	PATH=$(BIN):$$PATH $(PYTEST) tests/package

# The library comes first, while a fresh system has no gRPC or Protobuf.
test-smoke:
	@$(INSTALL_LIBRARIES) $(LIBRARY_PACKAGES)
	PYTHON=$(PYTHON) JOBS=$(JOBS) scripts/test-smoke library
	@$(INSTALL_LIBRARIES) $(PROGRAM_PACKAGES)
	PYTHON=$(PYTHON) JOBS=$(JOBS) scripts/test-smoke all

test-fresh:
	scripts/in-system $(SYSTEM) $(SYSTEMS)/$(SYSTEM) make JOBS=$(JOBS) $(TARGETS)

# The oldest supported system has the oldest glibc.
wheel:
	scripts/in-system $(WHEEL_SYSTEM) $(SYSTEMS)/$(WHEEL_SYSTEM) \
	  make JOBS=$(JOBS) WHEEL_PYTHONS='$(WHEEL_PYTHONS)' wheel-here
	install -D -m 644 -t dist $(SYSTEMS)/$(WHEEL_SYSTEM)/kvtide/dist/*.whl

wheel-here:
	@scripts/install-system $(LIBRARY_PACKAGES) $(PROGRAM_PACKAGES)
	PYTHON=$(PYTHON) JOBS=$(JOBS) scripts/wheel $(WHEEL_PYTHONS)

# vLLM has an environment of its own, of about 9 GB. The wheel reuses build/release.
test-vllm: install $(VENV)/vllm/.done
	rm -rf build/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=build/release -w build/wheel .
	$(VENV)/vllm/bin/python -m pip install --quiet --no-deps --force-reinstall build/wheel/*.whl
	TRITON_INTERPRET=1 $(VLLM_PYTEST) tests/vllm/gpu_runner
	$(VLLM_PYTEST) tests/vllm --ignore tests/vllm/gpu_runner

# What it finds lands in testdata/fuzz, where test-cpp reruns it.
FUZZERS ?= trace contract snapshot step
fuzz: $(VENV)/.dev
	@scripts/install-system clang $(CLANG_RUNTIME)
	cmake -B build/fuzz -G Ninja -DKVTIDE_TESTS=ON -DKVTIDE_SANITIZE=ON -DKVTIDE_SERVER=ON -DKVTIDE_FUZZ=ON \
	  -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build build/fuzz -j $(JOBS) --target $(FUZZERS:%=%_fuzzer)
	set -e; for reader in $(FUZZERS); do \
	  mkdir -p build/fuzz/$$reader; \
	  build/fuzz/tests/fuzz/$${reader}_fuzzer -max_total_time=$(FUZZ_SECONDS) -timeout=10 -close_fd_mask=2 \
	    -artifact_prefix=testdata/fuzz/$$reader/ build/fuzz/$$reader testdata/fuzz/$$reader; \
	done

lint: build quick-lint tidy

quick-lint: install $(VENV)/.dev
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check --quiet .
	$(BIN)/ruff check --quiet .
	$(BIN)/mypy

# clang-tidy cannot read GCC's precompiled headers. It reads the files as `make build` has, so
# where that has not joined them, it also finds a missing #include or a redundant declaration.
tidy: $(VENV)/.dev peer-sources
	mkdir -p build/tidy
	sed 's/ -Winvalid-pch -include [^ ]*//' build/release/compile_commands.json \
	  > build/tidy/compile_commands.json
	@printf '%s\n' $(JOINED) $(filter-out $(IN_JOINED),$(TIDY_FILES)) | \
	  xargs -P $(JOBS) -L 1 $(BIN)/clang-tidy -p build/tidy --quiet \
	  $(if $(JOINED),--checks=-readability-redundant-declaration)

format: $(VENV)/.dev
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

bench: build install $(VENV)/quanto/.done bench-gpu
	$(call peer,llama.cpp,ggml)
	$(call peer,ik_llama.cpp,ggml)
	cmake --build build/release -j $(JOBS) --target kvtide_bench kvtide_fork_bench
	[ -e build/bench.safetensors ] || $(BIN)/python bench/record_trace.py build/bench.safetensors
	$(BIN)/python bench/decode_bench.py build/release/bench/kvtide_bench \
	  --trace build/bench.safetensors --chart build/speed.png
	build/release/bench/kvtide_fork_bench
	PATH=$(BIN):$$PATH PYTHONPATH=$(VENV)/quanto $(BIN)/python bench/model_bench.py
	@scripts/install-system time
	$(BIN)/python bench/replay_bench.py
	$(BIN)/python bench/sidecar_bench.py
	KVTIDE_TEST_PEERS=$(PEERS) $(BIN)/python bench/store_bench.py
	$(BIN)/python bench/prompt_memory.py

# What can be known of a GPU's speed without one.
bench-gpu: build install $(if $(NVCC),$(VENV)/cuda/.done)
	cmake --build build/release -j $(JOBS) --target kvtide_host_bench
	build/release/bench/kvtide_host_bench
	$(if $(NVCC),$(BIN)/python bench/gpu_model.py $(VENV)/cuda/nvidia/cu13/bin/nvdisasm)

bench-llama: install $(VENV)/.dev
	$(call peer,llama.cpp,llama-bench llama-perplexity llama-quantize)
	$(call peer,ik_llama.cpp,llama-bench)
	$(BIN)/python bench/llama_bench.py $(PEERS) $(LLAMA)

bench-quality: install $(VENV)/kvpress/.done
	$(BIN)/python bench/quality_bench.py $(MODEL) $(ASK) --kvpress $(VENV)/kvpress

# The package, editable, with its extension built in build/release.
install: $(VENV)/.programs
	@echo "Building kvtide, and installing it with torch and transformers into $(VENV)"
	@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) --no-build-isolation -Cbuild-dir=build/release \
	  -Ccmake.define.KVTIDE_FAST_BUILD=ON -e '.[hf,client]'

# The same, with the tests and the benchmarks. It leaves `install` nothing to compile.
build: $(VENV)/.dev
	$(CONFIGURE) -B build/release -DKVTIDE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -DKVTIDE_BENCH=ON -DKVTIDE_PEERS=$(PEERS)
	cmake --build build/release -j $(JOBS)

build-sanitize: $(VENV)/.dev
	$(CONFIGURE) -B build/sanitize -DKVTIDE_SANITIZE=ON -DKVTIDE_SERVER=OFF \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build build/sanitize -j $(JOBS) --target kvtide_tests kvtide_kernel_tests \
	  kvtide_c_tests kvtide_replay_tests kvtide_cuda_check trace_fuzzer contract_fuzzer snapshot_fuzzer

build-races: $(VENV)/.dev
	$(CONFIGURE) -B build/races -DKVTIDE_CUDA=OFF \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=thread'
	cmake --build build/races -j $(JOBS) --target kvtide-server kvtide_tests

$(VENV)/.tools: Makefile
	@$(INSTALL_LIBRARIES) $(LIBRARY_PACKAGES)
	@echo "Making a Python environment in $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) 'pip>=23.1' 'scikit-build-core>=0.11' 'nanobind>=2.9'
	@touch $@

$(VENV)/.programs: $(VENV)/.tools
	@$(INSTALL_LIBRARIES) $(PROGRAM_PACKAGES)
	@touch $@

$(VENV)/.dev: $(VENV)/.programs
	@scripts/install-system $(TEST_PACKAGES)
	@echo "Installing pytest, clang-format, clang-tidy, ruff and mypy into $(VENV)"
	@$(PIP) pytest pytest-xdist 'clang-tidy~=22.1.8' 'ruff~=0.17.8' 'mypy~=2.5.0' \
	  clang-format==14.0.6 grpcio-health-checking grpcio-reflection gguf sentencepiece
	@touch $@

chromium:
	@scripts/install-system chromium || echo "With no Chromium, the page's tests will be skipped"

$(VENV)/.torch: $(VENV)/.tools
	@echo "Installing torch into $(VENV)"
	@$(PIP) $(TORCH)
	@touch $@

$(VENV)/oldest/.done: $(VENV)/.tools
	@echo "Installing transformers $(OLDEST_TRANSFORMERS), the oldest supported, into $(@D)"
	@$(PIP) --no-warn-conflicts --upgrade --target $(@D) transformers==$(OLDEST_TRANSFORMERS)
	@touch $@

peer-sources: | $(VENV)/.tools
	@$(call peer,llama.cpp)
	@$(call peer,ik_llama.cpp)

conda-llama:
	@if ! command -v micromamba >/dev/null; then \
	  echo "With no micromamba, the tests of conda-forge's llama.cpp will be skipped"; \
	elif [ ! -x $(PEERS)/conda-forge/bin/llama-server ]; then \
	  echo "Installing conda-forge's llama.cpp into $(PEERS)/conda-forge"; \
	  micromamba create --yes --quiet -p $(PEERS)/conda-forge -c conda-forge 'llama.cpp=9222=cpu*'; \
	fi

conda-valkey:
	@if ! command -v micromamba >/dev/null; then \
	  echo "With no micromamba, the tests that need conda-forge's Valkey will be skipped"; \
	elif [ ! -x $(PEERS)/valkey/bin/valkey-server ]; then \
	  echo "Installing conda-forge's Valkey into $(PEERS)/valkey"; \
	  micromamba create --yes --quiet -p $(PEERS)/valkey -c conda-forge valkey-server; \
	fi

$(VENV)/cuda/.done: $(VENV)/.tools
	@echo "Installing NVIDIA's CuTe headers and disassembler into $(@D)"
	@$(PIP) --no-deps --upgrade --target $(@D) 'nvidia-cutlass~=4.2' 'nvidia-cuda-nvdisasm~=13.0'
	@touch $@

$(VENV)/quanto/.done: $(VENV)/.tools
	@echo "Installing optimum-quanto, for transformers' QuantizedCache, into $(@D)"
	@$(PIP) --no-deps --upgrade --target $(@D) 'optimum-quanto~=0.2.7'
	@touch $@

# Those that need torch come without their dependencies, so as not to install it again.
$(VENV)/kvpress/.done: $(VENV)/.tools
	@echo "Installing kvpress, and the older transformers that it needs, into $(@D)"
	@$(PIP) --no-warn-conflicts --upgrade --target $(@D) 'transformers~=5.2.0' datasets cachetools fire psutil
	@$(PIP) --no-deps --upgrade --target $(@D) kvpress==0.5.5 accelerate peft
	@touch $@

$(VENV)/vllm/.done: pyproject.toml
	@echo "Installing vLLM into $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet pytest $(shell grep -o 'vllm==[0-9.]*' pyproject.toml)
	@touch $@

clean:
	rm -rf build
