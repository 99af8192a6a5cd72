# Every target sets up what it needs. PYTHON picks the interpreter that the environments are made from.
PYTHON ?= python3
SCRIPT ?= examples/train_detector.py
SANITIZE ?= all
VENV := .venv
VISION := .venv-vision
BIN := $(VENV)/bin

PACKAGE := pyproject.toml CMakeLists.txt tools/wheel_requirements.py $(shell find cmake csrc src -not -path '*__pycache__*')
CXX_FILES := $(shell find csrc -name '*.cpp' -o -name '*.h')

# $(call install,ENVIRONMENT,BUILD FOLDER,PIP OPTIONS) builds incrementally against that environment's torch.
install = PATH="$(CURDIR)/$(1)/bin:$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$${CMAKE_BUILD_PARALLEL_LEVEL:-$$(nproc)} \
	$(1)/bin/python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
	--config-settings=build-dir=build/$(2) $(3) .

.PHONY: build run generate finetune test test-aten test-models test-multinode lint bench bench-checks bench-distributed bench-models sanitize test-vision bench-vision docs clean

build: $(VENV)/.built

run: build
	$(BIN)/python "$(SCRIPT)" $(ARGS)

# These download a pretrained model from Hugging Face.
generate finetune: build $(VENV)/.models
	$(BIN)/python examples/$@.py $(ARGS)

test: build
	$(BIN)/python -m pytest $(ARGS)

# Every sample of PyTorch's operator and module databases, where `make test` takes a few.
test-aten: build
	$(BIN)/python tests/aten/sweep.py --full $(ARGS)

# Downloads pretrained models from Hugging Face.
test-models: build $(VENV)/.models
	$(BIN)/python -m pytest tests/models --npu-check=error $(ARGS)

# Needs root, for network namespaces.
test-multinode: build
	PYTHON=$(BIN)/python tests/distributed/two_nodes.sh

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py

bench: build $(VENV)/.bench
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks $(ARGS)

bench-checks: build
	$(BIN)/python -m benchmarks.checks

bench-distributed: build
	$(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed

bench-models: build $(VENV)/.models
	$(BIN)/python -m benchmarks.language_models $(ARGS)

# Python is not instrumented, so the sanitizer's runtime is preloaded, with libstdc++ for it to intercept throws.
sanitize: $(VENV)/.base
	$(call install,$(VENV),sanitize,--config-settings=cmake.define.NPU_SANITIZE=$(SANITIZE) \
		--config-settings=install.strip=false --upgrade --target build/sanitized)
	PYTHONPATH="$(CURDIR)/build/sanitized" ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest --capture=sys tests/sanitize/planted_overrun.py tests/ops \
		$(if $(filter all,$(SANITIZE)),tests/device,--ignore=tests/ops/test_instruction_sets.py) $(ARGS)

# torchvision does not import beside the pinned torch, so comparisons with it have an environment of their own.
test-vision: $(VISION)/.built
	$(VISION)/bin/python -m pytest $(ARGS)

bench-vision: $(VISION)/.built
	$(VISION)/bin/python -m benchmarks --vision $(ARGS)

docs: build
	$(BIN)/python tools/operator_table.py
	$(BIN)/python tools/unchecked_table.py

clean:
	rm -rf build $(VENV)/.built $(VISION)/.built

$(BIN)/python $(VISION)/bin/python:
	$(PYTHON) -m venv $(@D:/bin=)

$(VENV)/.base: requirements/base.txt requirements/build.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(VENV)/.lint $(VENV)/.bench $(VENV)/.models: $(VENV)/.%: requirements/%.txt $(VENV)/.base
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(VISION)/.base: requirements/vision.txt requirements/build.txt | $(VISION)/bin/python
	$(VISION)/bin/python -m pip install --quiet -r $<
	touch $@

$(VENV)/.built $(VISION)/.built: %/.built: %/.base $(PACKAGE)
	@echo "Building torch_npu into $*; the first time takes a few minutes."
	$(call install,$*,$(subst .,,$*))
	touch $@
