# Each target installs what it needs. See README.md.

VENV := build/venv
BIN := $(VENV)/bin
JOBS ?= $(shell nproc)
CXX_FILES = $(shell find include src python tests examples -name '*.cc' -o -name '*.h')

.PHONY: build demo test matrix architectures families families-page transformers-table previous sanitize fuzz lint stubs options-page format bench dist release-check clean

build:
	@scripts/require-tools compiler cmake
	@test -f build/.configured || { cmake -B build $(CMAKE_FLAGS) && touch build/.configured; }
	cmake --build build --parallel $(JOBS) --target reshard reshard_shared

demo: build
	rm -rf build/demo
	build/reshard inspect examples/llama-fsdp
	build/reshard merge examples/llama-fsdp build/demo
	build/reshard inspect build/demo --tensors

# Makes the environment that holds the target. torch is installed first and alone, or pip may take
# another build of it for what depends on it.
define make_venv
	@scripts/require-tools python
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet "$$(grep '^torch==' requirements-dev.txt)"
	$(@D)/bin/pip install --quiet -r requirements-dev.txt
endef

$(VENV)/.installed: requirements-dev.txt requirements-megatron.txt
	$(make_venv)
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python -r requirements-megatron.txt
	touch $@

TEST_FLAGS = $(CMAKE_FLAGS) -DRESHARD_TESTS=ON -DRESHARD_WERROR=ON -DRESHARD_PYTHON=ON \
	-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"

build/.configured-for-tests: $(VENV)/.installed
	@scripts/require-tools compiler cmake
	cmake -B build $(TEST_FLAGS)
	touch build/.configured $@

.PHONY: build-all
build-all: build/.configured-for-tests
	cmake --build build --parallel $(JOBS)

# An environment's Python. DeepSpeed compiles into that environment, with the ninja that is there.
python_in = PATH="$(CURDIR)/$(1)/bin:$$PATH" TORCH_EXTENSIONS_DIR="$(CURDIR)/$(1)/extensions" $(1)/bin/python
pytest_in = $(call python_in,$(1)) -m pytest -q --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile \
	$(PYTEST_FLAGS)

# DeepSpeed would compile its Adam on first use, which can take longer than a test waits for its ranks.
%/.compiled: %/.installed
	rm -rf $*/extensions
	DS_ACCELERATOR=cpu $(call python_in,$*) -c \
		'from deepspeed.ops.op_builder import FusedAdamBuilder; FusedAdamBuilder().load(verbose=False)'
	touch $@

# MinIO, for the tests of buckets, and s5cmd, which the benchmark compares with.
build/servers/.installed: | $(VENV)/.installed
	$(BIN)/python scripts/install_from_conda_forge.py $(@D) minio-server s5cmd
	touch $@

test: build-all $(VENV)/.compiled build/servers/.installed
	@scripts/require-tools zsh fish
	build/reshard_tests --gtest_brief=1
	$(call pytest_in,$(VENV))

# Every source, to every target, with each of the main options. `make test` runs a sample.
matrix: build-all
	RESHARD_MATRIX=all $(BIN)/python -m pytest -q tests/reliability/test_matrix.py $(PYTEST_FLAGS)

# Every type of model that transformers can build small, both ways. `make test` runs a sample.
architectures: build-all
	RESHARD_ARCHITECTURES=all $(BIN)/python -m pytest -q --numprocesses $(JOBS) \
		tests/architectures/test_every_type.py $(PYTEST_FLAGS)

# Every family of models through the real Megatron, with its optimizer. `make test` runs a sample.
families: build-all $(VENV)/.compiled
	RESHARD_FAMILIES=all $(call pytest_in,$(VENV)) --dist load tests/families

# Run this after a change to the table of families.
families-page: build-all
	build/families_page > docs/families.md

# Run this after the pin of transformers has moved.
transformers-table: $(VENV)/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=scripts $(BIN)/python -m transformers_table > build/table.inc
	mv build/table.inc src/models/transformers/table.inc

# The releases before the pinned ones, which users still resume with.
PREVIOUS_PINS := accelerate==1.13.0 deepspeed==0.19.5 peft==0.18.1 transformers==5.17.0
PREVIOUS_MEGATRON := megatron-core==0.19.0
PREVIOUS := build/venv-previous
# The tests in which a real framework loads what reshard wrote.
JUDGES := tests/model_parallel/test_megatron_loads.py tests/compat/test_save_and_load.py \
	$(addprefix tests/zero/test_,resume.py odd_runs.py frameworks.py) \
	$(addprefix tests/convert/test_,accelerate_*.py transformers_runs.py hf_*.py experts.py)

$(PREVIOUS)/.installed: requirements-dev.txt
	$(make_venv)
	$(PREVIOUS)/bin/pip install --quiet $(PREVIOUS_PINS)
	$(PREVIOUS)/bin/pip install --quiet --no-deps --ignore-requires-python $(PREVIOUS_MEGATRON)
	touch $@

previous: build-all $(PREVIOUS)/.compiled
	$(call pytest_in,$(PREVIOUS)) $(JUDGES)

# GCC 12's sanitizers cannot start where the kernel randomizes many bits of an address.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

sanitize: build/.configured-for-tests
	cmake --build build --parallel $(JOBS) --target reshard_tests_asan reshard_tests_tsan
	$(MAKE) --jobs $(JOBS) --output-sync run-asan run-tsan

.PHONY: run-asan run-tsan
run-asan run-tsan: run-%:
	$(FIXED_ADDRESSES) build/reshard_tests_$* --gtest_brief=1

fuzz:
	scripts/fuzz $(or $(FUZZ_SECONDS),600)

# clang-tidy reads each file alone, which also shows that it includes all that it needs.
lint: $(VENV)/.installed
	@scripts/require-tools compiler cmake
	cmake -B build/lint $(TEST_FLAGS) -DRESHARD_UNITY=OFF
	$(BIN)/ruff format --check --no-cache
	$(BIN)/ruff check --no-cache
	$(BIN)/mypy --cache-dir build/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	@printf '%s\n' $(filter %.cc,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy -p build/lint --quiet

# Run this after a change to the table of options.
stubs: build-all
	PYTHONPATH=python $(BIN)/python scripts/write_stubs.py | \
		$(BIN)/ruff format --stdin-filename _keywords.pyi > python/reshard/_keywords.pyi

# And this, which writes the manual's list of options.
options-page: build-all
	PYTHONPATH=python $(BIN)/python scripts/write_options_page.py build/reshard > docs/options.md

format: $(VENV)/.installed
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

# The command of version 0.1.0, which the benchmark compares with.
RELEASED := build/released
$(RELEASED)/build/reshard:
	@scripts/require-tools git
	mkdir -p $(RELEASED)
	git archive ec48992 | tar -x -C $(RELEASED)
	$(MAKE) -C $(RELEASED) build

bench: build-all build/servers/.installed $(RELEASED)/build/reshard
	@scripts/require-tools time
	PYTHONPATH=python $(BIN)/python -m bench --reshard build/reshard --work build/bench \
		--released $(RELEASED)/build/reshard --chart docs/speed.svg $(BENCH_FLAGS)

DIST_BIN := $(CURDIR)/build/dist-venv/bin
# The wheel is built from the sdist, which shows that the sdist is complete.
BUILD_DIST = CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) "$(DIST_BIN)/pyproject-build"

build/dist-venv/.installed:
	@scripts/require-tools python
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet build
	touch $@

# conda-forge's compiler for one version of glibc, and libraries that can be linked statically. It
# has no static libdeflate, so that is Debian's. The compiler would have each binary look for its
# libraries in this folder, which the last step prevents.
build/glibc-%/.installed: | build/dist-venv/.installed
	@command -v apt-get >/dev/null || { echo "make dist GLIBC=$* needs Debian or Ubuntu"; exit 1; }
	"$(DIST_BIN)/pip" install --quiet auditwheel patchelf "$$(grep '^py-rattler==' requirements-dev.txt)"
	"$(DIST_BIN)/python" scripts/install_from_conda_forge.py $(@D) sysroot_linux-64=$* \
		gxx_impl_linux-64=14 cli11=2.3 fmt rapidjson xxhash yaml zlib zstd-static
	scripts/unpack-debian-packages "$(CURDIR)/$(@D)/debian" libdeflate-dev
	cp $(@D)/debian/usr/include/libdeflate.h $(@D)/include
	cp $(@D)/debian/usr/lib/*/libdeflate.a $(@D)/lib
	sed -i 's/%{!static:-rpath [^}]*}//' $(@D)/lib/gcc/*/*/specs
	touch $@

ifndef GLIBC
dist: build/dist-venv/.installed
	@scripts/require-tools compiler cmake
	$(BUILD_DIST) --outdir dist
else
# A system with an old glibc also has an old libstdc++, so the wheel brings its own. auditwheel
# gives the wheel its tag, and fails if either binary needs more than that tag promises.
TOOLCHAIN := $(CURDIR)/build/glibc-$(GLIBC)
dist: build/glibc-$(GLIBC)/.installed
	@scripts/require-tools cmake
	rm -rf build/untagged
	CONDA_PREFIX="$(TOOLCHAIN)" CXX="$(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++" \
		LDFLAGS=-static-libstdc++ $(BUILD_DIST) --outdir build/untagged
	PATH="$(DIST_BIN):$$PATH" auditwheel repair --only-plat --wheel-dir dist \
		--plat manylinux_$(subst .,_,$(GLIBC))_x86_64 build/untagged/*.whl
	mv build/untagged/*.tar.gz dist
endif

# Every way of installing, of which CI has time for only one. Each builds the project again.
release-check: build-all build/servers/.installed
	@scripts/require-tools git
	RESHARD_INSTALLS=all $(BIN)/python -m pytest -q -m '' tests/install $(PYTEST_FLAGS)

clean:
	rm -rf build dist python/reshard/_core.*.so
