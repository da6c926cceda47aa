# Each target sets up $(VENV) and builds in place first. For another torch: make test TORCH=2.13.0
TORCH ?= 2.14.1
VENV ?= .venv-$(TORCH)
OUTER_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)
export TORCH_RAGGED_EMULATOR = 1
SOURCES = $(shell find csrc test/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu')
BUILD = python setup.py -q build --build-base build/$(TORCH) build_ext --inplace
ALL_BENCHMARKS = --store build/results.json --output docs/results.md --thp '^(nested_t|to_p|from_p|pack).*(text|prot)|200 MB, first' \
	--compiled '^(nested_tensor|to_padded|from_padded|pack, sorted|sum|softmax): text|1 MB, first|^sweep, rows of 3|^attention, .*median 20'
OPERATOR_TESTS = $(patsubst %,test_%.py,malformed attention blocks constant_pad cuda join packed padded reduce select \
	sort_and_matmul sparse)
ARM_TESTS = $(patsubst %,test_%.py,padded reduce select sort_and_matmul attention per_item)

.PHONY: build demo test matrix sanitize lint format bench docs models gpu-check wheels arm-check

$(VENV)/ready: requirements-dev.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install -q $(if $(filter newest,$(TORCH)),--upgrade torch,torch==$(TORCH)) -r requirements-dev.txt
	touch $@

build: $(VENV)/ready
	$(BUILD)

demo: build
	python docs/examples/demo.py

test: build
	OMP_WAIT_POLICY=passive python -m pytest -q -n 2 --dist loadgroup $(ARGS)

matrix:
	for version in 2.11.0 2.13.0 2.14.1 newest; do PATH='$(OUTER_PATH)' $(MAKE) test TORCH=$$version || exit; done

# With GCC on Linux. The package is built apart, and the tests run from their own folder so that they import that build.
sanitize: export TORCH_RAGGED_SANITIZE = 1
sanitize: $(VENV)/ready
	python setup.py -q build --build-base build/sanitize --build-lib build/sanitize/lib
	cd test && PYTHONPATH=../build/sanitize/lib OMP_WAIT_POLICY=passive \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		python -m pytest -q -n 2 --capture=sys -m "not large and not compiles" --malformed 100000 $(or $(ARGS),$(OPERATOR_TESTS))

lint: $(VENV)/ready
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(SOURCES)

format: $(VENV)/ready
	ruff format .
	ruff check --fix .
	clang-format -i $(SOURCES)

bench: build
	pip install -q --no-deps fbgemm-gpu-cpu==1.9.0
	pip install -q sentence-transformers
	python -m benchmarks $(or $(ARGS),$(ALL_BENCHMARKS))

docs: build
	python docs/list_functions.py > docs/functions.md
	sphinx-build -q -W docs site

models: build
	python docs/list_models.py > build/tested_models.md
	mv build/tested_models.md docs

# Uses the python on PATH and installs nothing, so it needs no network.
gpu-check: export PATH := $(OUTER_PATH)
gpu-check: export TORCH_RAGGED_EMULATOR = 0
gpu-check: TORCH = gpu
gpu-check:
	python -c "import torch; print(torch.cuda.get_device_name())"
	$(BUILD)
	python -m torch_ragged
	bash test/gpu_check.sh

# ARGS may name releases of torch, and --cuda.
wheels: $(VENV)/ready
	pip install -q auditwheel build patchelf wheel
	python tools/wheels.py $(ARGS)

arm-check: $(VENV)/ready
	pip install -q uv
	bash tools/arm_check.sh $(TORCH) $(or $(ARGS),$(ARM_TESTS))
