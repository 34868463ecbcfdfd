# `make test TORCH=2.11.0` runs the suite on another release, in an environment of its own.
PINNED := 2.13.0
TORCH ?= $(PINNED)
PYTHON ?= python3
VENV := .venv$(if $(filter $(PINNED),$(TORCH)),,-$(TORCH))
BIN := $(VENV)/bin
# The simulated accelerator takes over torch.accelerator for good, so it gets its own process.
SIM := --modestack-device=sim
BENCHMARKS := dispatch fingerprint overlap sharded decoding building

.PHONY: demo test test-full lint bench

demo: $(VENV)/package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -q
	$(BIN)/python -m pytest -q $(SIM) -m "on_device and not slow" --ignore tests/distributed

test-full: test
	$(BIN)/python -m pytest -q -m slow
	$(BIN)/python -m pytest -q $(SIM) -m "on_device and slow" --ignore tests/distributed

# Annotations differ between releases of torch, so types are checked against the pinned one.
lint: $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
ifeq ($(TORCH),$(PINNED))
	PYTHONPATH=stubs $(BIN)/mypy --strict
endif

bench: $(VENV)/tools
	@for name in $(BENCHMARKS); do echo; $(BIN)/python -m benchmarks.$$name || exit; done

# Torch goes first and alone: asked for by another package, pip would pick the newest release.
$(VENV)/package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q torch==$(TORCH)
	$(BIN)/python -m pip install -q torch==$(TORCH) numpy -e .
	touch $@

$(VENV)/tools: $(VENV)/package
	$(BIN)/python -m pip install -q torch==$(TORCH) -e ".[dev]"
	touch $@
