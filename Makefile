# Every target sets up what it needs. PYTHON picks the interpreter that the environments are made from.
PYTHON ?= python3
SCRIPT ?= examples/train_detector.py
SANITIZE ?= all
TOOL ?= memcheck
VENV := .venv
VISION := .venv-vision
BIN := $(VENV)/bin

# The CUDA engine needs a CUDA build of torch, which the environment that has torchvision has.
CUDA ?= $(if $(filter cuda,$(shell echo "$(TORCH_NPU_ENGINE)" | tr A-Z a-z)),1)
ifeq ($(filter-out 0 OFF off,$(CUDA)),)
  ENVIRONMENT := $(VENV)
  BUILT := $(VENV)/.built
else
  ENVIRONMENT := $(VISION)
  BUILT := $(VISION)/.built-cuda
endif
RUN := $(ENVIRONMENT)/bin

PACKAGE := pyproject.toml CMakeLists.txt tools/wheel_requirements.py $(shell find cmake csrc src -not -path '*__pycache__*')
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
NOT_OF_KERNELS := instruction_sets opcheck tracing export replay
WHEEL_NVCC := build/nvcc/nvidia/cu13/bin/nvcc
NVCC ?= $(or $(shell command -v nvcc),$(WHEEL_NVCC))

# $(call install,ENVIRONMENT,BUILD FOLDER,PIP OPTIONS) builds incrementally against that environment's torch.
install = PATH="$(CURDIR)/$(1)/bin:$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$${CMAKE_BUILD_PARALLEL_LEVEL:-$$(nproc)} \
	$(1)/bin/python -m pip install --quiet --no-build-isolation --no-deps --force-reinstall \
	--config-settings=build-dir=build/$(2) $(3) .

.PHONY: build run generate finetune test test-aten test-aten-meta test-aten-graphs test-models test-multinode test-simulated compile-cuda lint bench bench-checks bench-compiled bench-distributed bench-dry-run bench-graphs bench-models sanitize compute-sanitizer test-vision bench-vision docs clean

build: $(BUILT)

run: build
	$(RUN)/python "$(SCRIPT)" $(ARGS)

# These download a pretrained model from Hugging Face.
generate finetune: build $(ENVIRONMENT)/.models
	$(RUN)/python examples/$@.py $(ARGS)

test: build
	$(RUN)/python -m pytest $(ARGS)

# Every sample of PyTorch's operator and module databases, where `make test` takes a few.
test-aten: build
	$(RUN)/python tests/aten/sweep.py --full $(ARGS)

# The shapes that the meta engine gives for those samples.
test-aten-meta: build
	$(RUN)/python tests/aten/meta_sweep.py $(ARGS)

# Those samples in graphs, against eager calls.
test-aten-graphs: build
	$(RUN)/python tests/aten/graph_sweep.py $(ARGS)

# Downloads pretrained models from Hugging Face.
test-models: build $(ENVIRONMENT)/.models
	$(RUN)/python -m pytest tests/models --npu-check=error $(ARGS)

# Needs root, for network namespaces.
test-multinode: build
	PYTHON=$(RUN)/python tests/distributed/two_nodes.sh

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py

bench: build $(ENVIRONMENT)/.bench
	PATH="$(CURDIR)/$(RUN):$$PATH" $(RUN)/python -m benchmarks $(ARGS)

bench-checks: build
	$(RUN)/python -m benchmarks.checks

bench-distributed: build
	$(RUN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed

bench-dry-run: build
	$(RUN)/python -m benchmarks.dry_run

bench-graphs: build $(ENVIRONMENT)/.models
	$(RUN)/python -m benchmarks.graphs

bench-models: build $(ENVIRONMENT)/.models
	$(RUN)/python -m benchmarks.language_models $(ARGS)

bench-compiled: build $(ENVIRONMENT)/.models
	$(RUN)/python -m benchmarks.compiled $(ARGS)

# Python is not instrumented, so the sanitizer's runtime is preloaded, with libstdc++ for it to intercept throws.
sanitize: $(VENV)/.base
	$(call install,$(VENV),sanitize,--config-settings=cmake.define.NPU_SANITIZE=$(SANITIZE) \
		--config-settings=install.strip=false --upgrade --target build/sanitized)
	PYTHONPATH="$(CURDIR)/build/sanitized" ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest --capture=sys tests/sanitize/planted_overrun.py tests/ops \
		$(if $(filter all,$(SANITIZE)),tests/device tests/graphs,$(NOT_OF_KERNELS:%=--ignore=tests/ops/test_%.py)) $(ARGS)

# Needs a GPU and the CUDA toolkit. Cached memory would hide overruns, and libraries probe with calls that fail.
compute-sanitizer: $(VISION)/.built-cuda
	TORCH_NPU_ENGINE=cuda PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(TOOL) --error-exitcode 1 \
		$(if $(filter memcheck,$(TOOL)),--report-api-errors no) $(VISION)/bin/python -m pytest $(or $(ARGS),tests/ops)

# The CUDA engine and its kernels on a stand-in for a GPU. It is installed beside the ordinary build.
test-simulated: $(VENV)/.base
	$(call install,$(VENV),simulate,--config-settings=cmake.define.NPU_CUDA=simulated --upgrade --target build/simulated)
	PYTHONPATH="$(CURDIR)/build/simulated" TORCH_NPU_ENGINE=cuda $(BIN)/python -m pytest $(ARGS)

# Needs neither torch nor a GPU. One unit and one PTX for both GPUs take a third of the time.
compile-cuda: $(filter $(WHEEL_NVCC),$(NVCC))
	@mkdir -p build
	printf '#include "%s"\n' $(wildcard csrc/kernels/cuda/*.cu) >build/kernels.cu
	$(NVCC) -std=c++20 -I. -Icsrc -arch=compute_80 -code=sm_80,sm_90 -Werror=all-warnings -Xptxas=--warn-on-spills \
		-Xcompiler=-Wall,-Wextra -c build/kernels.cu -o build/kernels.o

$(WHEEL_NVCC): requirements/nvcc.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target build/nvcc -r $<
	touch $@

# torchvision does not import beside the pinned torch, so comparisons with it have an environment of their own.
test-vision: $(VISION)/.built
	$(VISION)/bin/python -m pytest $(ARGS)

bench-vision: $(VISION)/.built
	$(VISION)/bin/python -m benchmarks --vision $(ARGS)

docs: build
	$(RUN)/python tools/operator_table.py
	$(RUN)/python tools/unchecked_table.py
	$(RUN)/python tools/name_table.py

clean:
	rm -rf build $(VENV)/.built $(VISION)/.built $(VISION)/.built-cuda

$(BIN)/python $(VISION)/bin/python:
	$(PYTHON) -m venv $(@D:/bin=)

$(VENV)/.base: requirements/base.txt requirements/build.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(VENV)/.lint $(VENV)/.bench $(VENV)/.models: $(VENV)/.%: requirements/%.txt $(VENV)/.base
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

# Without the files that these include, which pin the other environment's torch.
$(VISION)/.bench $(VISION)/.models: $(VISION)/.%: requirements/%.txt $(VISION)/.base
	$(VISION)/bin/python -m pip install --quiet $$(grep -v '^[-#]' $<)
	touch $@

$(VISION)/.base: requirements/vision.txt requirements/build.txt | $(VISION)/bin/python
	$(VISION)/bin/python -m pip install --quiet -r $<
	touch $@

$(VENV)/.built $(VISION)/.built: %/.built: %/.base $(PACKAGE)
	@echo "Building torch_npu into $*; the first time takes about 12 minutes on two cores."
	@rm -f $*/.built-cuda
	$(call install,$*,$(subst .,,$*))
	touch $@

$(VISION)/.built-cuda: $(VISION)/.base $(PACKAGE)
	@echo "Building torch_npu with the CUDA engine into $(VISION); the first time takes about 12 minutes on two cores."
	@rm -f $(VISION)/.built
	$(call install,$(VISION),cuda,--config-settings=cmake.define.NPU_CUDA=ON)
	touch $@
