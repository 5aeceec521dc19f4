PYTHON ?= python3
PYTHONS := 3.12, 3.13, 3.14, 3.15
BIN := .venv/bin
READY := .venv/.ready
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses=2 --dist=loadfile --no-loadscope-reorder

.PHONY: run test test-fast lint docs bench gpu

run: $(READY)
	@$(BIN)/python run.py $(ARGS)

# Compile the source once, so that the tests' subprocesses reuse the bytecode.
test: $(READY)
	@$(BIN)/python -m compileall -q src
	$(PYTEST) $(ARGS)

test-fast: $(READY)
	$(PYTEST) -m "not slow" $(ARGS)

# Build the manual in site/. A broken link or an invalid docstring fails the build.
docs: $(READY)
	$(BIN)/python -m mkdocs build --strict

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY) .peers
	@PYTHONPATH=.peers $(BIN)/python -m benchmarks $(BENCH)

gpu: $(READY)
	@$(BIN)/python -m benchmarks.gpu_suite $(PART) $(ARGS)

# The benchmarks' baseline libraries. torch-uncertainty declares support only up to Python 3.13,
# but the benchmarked code also runs on later versions.
.peers: benchmarks/peers.txt | $(READY)
	$(BIN)/python -m pip install --upgrade --no-deps --ignore-requires-python --target $@ --requirement $<
	@touch $@

# Check the Python version before creating the virtual environment.
$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; "%d.%d" % sys.version_info[:2] in "$(PYTHONS)".split(", ") or sys.exit( \
		"Surefoot supports Python $(PYTHONS), but $(PYTHON) is %s. Set PYTHON, for example: " \
		"make $(or $(MAKECMDGOALS),run) PYTHON=python$(lastword $(PYTHONS))" % sys.version.split()[0])'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	@touch $@
