# Every target installs what it lacks, and says so. See docs/development.md.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# A dependency's plugin may be missing from the release that the oldest transformers takes.
PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q
OLDEST_TRANSFORMERS := 5.17.0

BUILD_PACKAGES := ca-certificates g++ cmake ninja-build libabsl-dev python3 python3-dev python3-venv
TEST_PACKAGES := libgtest-dev libgmock-dev libbenchmark-dev clang-format clang-tidy
CXX_FOLDERS := kernels eviction cachemgr python tests bench
CXX_FILES = $(shell find $(CXX_FOLDERS) -name '*.cc' -o -name '*.h')

.PHONY: demo test test-cpp test-sanitize test-python lint format bench install build clean
.NOTPARALLEL:

demo: install
	@$(BIN)/python examples/demo.py

test: lint test-cpp test-sanitize test-python

test-cpp: build
	ctest --test-dir build/release --output-on-failure -j $(JOBS)

test-sanitize: $(VENV)/.dev
	cmake -B build/sanitize -G Ninja -DKVTIDE_TESTS=ON -DKVTIDE_SANITIZE=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build build/sanitize -j $(JOBS)
	ctest --test-dir build/sanitize --output-on-failure -j $(JOBS)

test-python: install $(VENV)/.dev $(VENV)/oldest/.done
	PYTHONPATH=$(abspath $(VENV))/oldest $(PYTEST) tests/python/test_hf*.py
	$(PYTEST)

lint: build
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check --quiet .
	$(BIN)/ruff check --quiet .
	$(BIN)/mypy
	printf '%s\n' $(filter %.cc,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy -p build/release --quiet

format: $(VENV)/.dev
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

bench: build
	build/release/bench/kvtide_bench
	$(BIN)/python bench/model_bench.py

# The package, editable, with its extension built in build/release.
install: $(VENV)/.tools
	@echo "Building kvtide, and installing it with torch and transformers into $(VENV)"
	@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) --no-build-isolation -Cbuild-dir=build/release -e '.[hf]'

# The tests and the benchmarks, beside it.
build: $(VENV)/.dev install
	cmake -B build/release -DKVTIDE_TESTS=ON -DKVTIDE_BENCH=ON
	cmake --build build/release -j $(JOBS)

$(VENV)/.tools: Makefile
	@scripts/install-system $(BUILD_PACKAGES)
	@echo "Making a Python environment in $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) 'pip>=23.1' 'scikit-build-core>=0.11' 'nanobind>=2.9'
	@touch $@

$(VENV)/.dev: $(VENV)/.tools
	@scripts/install-system $(TEST_PACKAGES)
	@echo "Installing pytest, ruff and mypy into $(VENV)"
	@$(PIP) pytest 'ruff~=0.17.8' 'mypy~=2.5.0'
	@touch $@

$(VENV)/oldest/.done: $(VENV)/.tools
	@echo "Installing transformers $(OLDEST_TRANSFORMERS), the oldest supported, into $(@D)"
	@$(PIP) --no-warn-conflicts --upgrade --target $(@D) transformers==$(OLDEST_TRANSFORMERS)
	@touch $@

clean:
	rm -rf build
