PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready
# On Linux the default PyTorch wheel brings gigabytes of CUDA. For the CPU build:
#   make demo TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=

.PHONY: setup demo test test-slow test-gpu lint type docs bench metaworld homegrid

setup: $(READY)

# Box2D has no wheel, and its build finds SWIG only if that is installed first.
$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt setuptools swig
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --constraint constraints.txt --no-build-isolation box2d-py
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	@echo "Hopper on Earth, then on the Moon: four to seven minutes on two cores."
	@$(BIN)/blast-agent run envs/hopper-demo.toml --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-gpu: $(READY)
	$(BIN)/pytest -rs -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

type: $(READY)
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python docs/write_reference.py
	$(BIN)/mkdocs build

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python scripts/bench.py $(ARGS)

# Each pins an old MuJoCo or Gym, so it gets an environment of its own, where its tests then run.
metaworld homegrid:
	$(PYTHON) -m venv .venv-$@
	.venv-$@/bin/pip install --quiet $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch==2.13.0
	.venv-$@/bin/pip install --quiet --editable '.[$@]' hypothesis pytest
	.venv-$@/bin/pytest tests/test_suites.py -k 'not lunar'
