# `make test TORCH=2.11.0` or `make test PYTHON=python3.13` runs in an environment of its own.
PINNED := 2.13.0
TORCH ?= $(PINNED)
PYTHON ?= python3
NAMED := $(filter-out python3,$(PYTHON))
VERSION := $(if $(NAMED),-py$(shell $(PYTHON) -c 'import sys; print(sys.version_info[1])'))
VENV := .venv$(VERSION)$(if $(filter $(PINNED),$(TORCH)),,-$(TORCH))
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q
# The simulated accelerator takes over torch.accelerator for good, so it gets its own process.
SIM := --modestack-device=sim
# torchvision needs the torch that it was built with, so it gets its own environment.
VISION := .venv-vision
BENCHMARKS := dispatch native growth fingerprint overlap sharded models decoding attaching tools building

# The extension is built in the checkout, once for each Python. One build serves every torch.
GATES := modestack/_torch/_gates
SYSCONFIG = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.$(1))')
EXTENSION := $(GATES)$(call SYSCONFIG,get_config_var("EXT_SUFFIX"))
COMPILE = $(CXX) -std=c++17 -isystem $(call SYSCONFIG,get_path("include")) $(GATES).cpp
LINK := -shared -fPIC $(if $(filter Darwin,$(shell uname)),-undefined dynamic_lookup)
# `install()` turns the extension on. With `--native` it is on in every test, and must be there.
NATIVE_SHARE := tests/scopes tests/carry tests/devices/test_factories.py \
	$(addprefix tests/stack/test_,default_device.py stale_state.py) \
	$(addprefix tests/dispatch/test_,handlers.py mode_groups.py running_modules.py call_sites.py)
CORE := --ignore tests/distributed --ignore tests/native

.PHONY: demo test test-full test-slow test-slow-sim test-vision coverage lint bench
.PHONY: test-cpu test-sim test-native test-sanitized extension docs

demo: $(VENV)/package
	$(BIN)/python examples/demo.py

# The stages share nothing, so two run at a time. `make -j2 test-full` does the same.
test: lint
	$(MAKE) -j2 test-cpu test-sim

test-cpu: $(VENV)/tools
	$(PYTEST)

test-sim: $(VENV)/tools
	$(PYTEST) --native $(NATIVE_SHARE)
	$(PYTEST) $(SIM) -m "on_device and not slow and not slow_on_sim"

test-full: test test-slow test-slow-sim test-vision test-native test-sanitized

test-slow: $(VENV)/tools
	$(PYTEST) -m slow

test-slow-sim: $(VENV)/tools
	$(PYTEST) $(SIM) -m "on_device and (slow or slow_on_sim)"

test-vision: $(VISION)/tools
	$(VISION)/bin/python -m pytest -q $(SIM) -m slow -k torchvision tests/downstream

test-native: $(VENV)/tools
	$(PYTEST) --native $(CORE)
	$(PYTEST) --native $(CORE) $(SIM) -m "on_device and not slow"
	MODESTACK_NATIVE=0 $(PYTEST) $(CORE)

# This runs in a copy, so that the checkout keeps its own build. AddressSanitizer must be loaded
# first, and needs the C++ library loaded to follow torch's exceptions. Python frees little at exit.
test-sanitized: $(VENV)/tools
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -R modestack tests pyproject.toml build/sanitized
	$(COMPILE) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all $(LINK) \
		-o build/sanitized/$(EXTENSION)
	cd build/sanitized && PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$(foreach name,asan stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))" \
		$(abspath $(BIN))/python -m pytest -q --native --capture=sys tests/native

coverage: $(VENV)/tools
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -q
	$(BIN)/coverage run -m pytest -q $(SIM) -m "on_device and not slow and not slow_on_sim"
	$(BIN)/coverage combine -q
	$(BIN)/coverage report

# Annotations differ between releases of torch, so types are checked against the pinned one.
lint: $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(COMPILE) -O2 -Wall -Wextra -Wpedantic -Wshadow -Werror -c -o /dev/null
ifeq ($(VENV),.venv)
	PYTHONPATH=stubs $(BIN)/mypy --strict
endif

# The site is built from a copy that has the checkout's layout, so the same links work in both.
docs: $(VENV)/tools
	$(BIN)/python docs/make_reference.py > docs/reference.md
	rm -rf build/manual && mkdir -p build/manual
	cp -R README.md CONTRIBUTING.md docs examples build/manual
	$(BIN)/mkdocs build

bench: $(VENV)/tools
	@for name in $(BENCHMARKS); do echo; $(BIN)/python -m benchmarks.$$name || exit; done

# `make test-gpu` installs nothing: it uses $(PYTHON) as it is, and this checkout. Each part is a
# target of its own, and `DEVICE=sim` rehearses any of them without a GPU.
DEVICE ?= cuda
GPU_PARTS := core collectives mesh operators spatial sweeps bench
HERE := PYTHONPATH=$(CURDIR) $(PYTHON)
ON_GPU := $(HERE) -m pytest -ra --modestack-device=$(DEVICE)
OPERATORS := attention fallback moves
QUICK := -m "on_device and not slow"

.PHONY: test-gpu $(GPU_PARTS:%=test-gpu-%)

test-gpu:
	$(MAKE) --keep-going $(GPU_PARTS:%=test-gpu-%)

# The machine may have no compiler. The extension's tests then skip, and say why.
test-gpu-core:
	-$(MAKE) extension
	$(ON_GPU) $(QUICK) --ignore tests/distributed

test-gpu-collectives:
	$(ON_GPU) $(QUICK) tests/distributed/async

test-gpu-mesh:
	$(ON_GPU) $(QUICK) tests/distributed \
		$(addprefix --ignore=tests/distributed/,async spatial $(OPERATORS))

test-gpu-operators:
	$(ON_GPU) $(QUICK) $(addprefix tests/distributed/,$(OPERATORS))

test-gpu-spatial:
	$(ON_GPU) $(QUICK) tests/distributed/spatial

test-gpu-sweeps:
	$(ON_GPU) -m "on_device and slow" --ignore tests/distributed

test-gpu-bench:
	@for name in accelerator sharded overlap; do \
		echo; $(HERE) -m benchmarks.$$name --device $(DEVICE) || exit; done

extension: $(EXTENSION)

# A process that has the old file loaded would crash if it were overwritten.
$(EXTENSION): $(GATES).cpp
	rm -f $@
	$(COMPILE) -O2 $(LINK) -o $@

# Torch goes first and alone: asked for by another package, pip would pick the newest release.
# An interpreter that is named may bring its own torch, as conda's does.
$(VENV)/package: pyproject.toml
	$(PYTHON) -m venv $(if $(NAMED),--system-site-packages) $(VENV)
	$(BIN)/python -m pip install -q torch==$(TORCH)
	$(BIN)/python -m pip install -q torch==$(TORCH) numpy -e .
	touch $@

$(VENV)/tools: $(VENV)/package | $(EXTENSION)
	$(BIN)/python -m pip install -q torch==$(TORCH) -e ".[dev]"
	touch $@

$(VISION)/tools:
	python3 -m venv $(VISION)
	$(VISION)/bin/python -m pip install -q torch==2.14.1 torchvision==0.29.1 pytest pytest-timeout
	touch $@
